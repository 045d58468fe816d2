"""Any Gymnasium vector env as a TorchRL env."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from tire_torchrl.compat import make_unchecked_tensordict
from tire_torchrl.envs.batched import BatchedEnv, Observations
from tire_torchrl.envs.seeds import derive_level_seed, isolate_global_rng
from tire_torchrl.envs.structure import StructuredObservation, is_flattenable, is_structured, map_leaves
from tire_torchrl.envs.tasks import Task
from tire_torchrl.envs.validation import OutputValidator, check_finite_observations, probe_env
from tire_torchrl.errors import InputError
from tire_torchrl.models.observation_format import has_image_shape
from tire_torchrl.progress import track_progress


class GymnasiumVectorAdapter(BatchedEnv):
    """Adapts a vector env in next-step autoreset mode. Envs that are done are reset before the autoreset applies.

    The entries of a `Dict` observation become the top-level keys of the TensorDict.
    """

    def __init__(
        self,
        vector: VectorEnv,
        task: Task,
        seed: int,
        device: torch.device,
        terminals: bool,
        keep_float64: bool = False,
    ) -> None:
        space = vector.single_observation_space
        boxes: dict[str, Any] = dict(space) if isinstance(space, spaces.Dict) else {_get_observation_key(space): space}
        self._dtypes = map_leaves(
            lambda box: np.dtype(np.float32) if box.dtype == np.float64 and not keep_float64 else box.dtype, boxes
        )
        specs = dict(Composite(map_leaves(_make_box_spec, boxes, self._dtypes)).items())
        super().__init__(task, vector.num_envs, device, specs, _make_action_spec(vector.single_action_space))
        self.terminals = terminals
        self.vector = vector
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed or 0
        self._stream_index = 0
        self._started = False
        self._resumed = False
        self._is_reseeded = np.zeros(self.vector.num_envs, dtype=bool)

    def step_tensors(self, action: Tensor) -> tuple[Observations, Tensor, Tensor, Tensor]:
        actions = self._convert_actions(action.detach().cpu().numpy())
        observation, reward, terminated, truncated, _ = self.vector.step(actions)
        if not self.terminals:  # the env cannot continue past a terminal state, so the episode is truncated
            truncated = terminated | truncated
            terminated = np.zeros_like(terminated)
        return (
            self._convert_observations(observation),
            self._to_tensor(reward.astype(np.float32)[:, None]),
            self._to_tensor(terminated[:, None]),
            self._to_tensor(truncated[:, None]),
        )

    def _convert_actions(self, actions: np.ndarray) -> np.ndarray:
        space = self.vector.single_action_space
        if isinstance(space, spaces.Box):
            is_integer = np.issubdtype(space.dtype, np.integer)
            return (actions.round() if is_integer else actions).clip(space.low, space.high).astype(space.dtype)
        actions = actions.astype(space.dtype)
        # ALE's vector env hangs on an out-of-range action.
        if self.task.game and isinstance(space, spaces.Discrete) and ((actions < 0) | (actions >= space.n)).any():
            raise InputError(f"actions {np.unique(actions).tolist()} are out of range; use 0 to {space.n - 1}")
        return actions + space.start if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else actions

    def reset_tensors(self, mask: Tensor | None) -> Observations:
        all_envs = np.ones(self.vector.num_envs, dtype=bool)
        reset_mask = all_envs if mask is None or not self._started else mask.cpu().numpy()
        if not reset_mask.any():  # Gymnasium rejects an all-false mask
            return self._convert_observations(deepcopy(self._last_observation))
        seeds: list[int | None] = [None] * len(reset_mask)
        if not (self._started or self._resumed):
            seeds = [self._seed + index for index in range(len(reset_mask))]
        else:
            # Without reseeding, env i + 1 would generate the same levels as env i of the next seed.
            for index in np.flatnonzero(reset_mask & ~self._is_reseeded):
                seeds[index] = derive_level_seed(self._seed, self._stream_index)
                self._stream_index += 1
            self._is_reseeded |= reset_mask
        self._started = True
        return self._convert_observations(self._reset_vector(reset_mask, seeds))

    def _reset_vector(self, reset_mask: np.ndarray, seeds: list[int | None]) -> np.ndarray:
        assert isinstance(self.vector, SyncVectorEnv)
        return self.vector.reset(seed=seeds, options={"reset_mask": reset_mask})[0]

    def _convert_observations(self, observation: Any) -> Observations:
        self._last_observation = observation
        entries = observation if isinstance(observation, dict) else dict.fromkeys(self._dtypes, observation)
        return self._convert_entries(entries, self._dtypes)

    def _convert_entries(self, entries: dict[str, Any], dtypes: dict[str, Any]) -> Observations:
        tensors: dict[str, Any] = {}
        for key, dtype in dtypes.items():
            if isinstance(dtype, dict):
                nested_tensors = self._convert_entries(entries[key], dtype)
                tensors[key] = make_unchecked_tensordict(nested_tensors, self.batch_size, self.device)
            else:
                array = entries[key].astype(dtype, copy=False)
                check_finite_observations(array, self.task.spec.id)
                tensors[key] = self._to_tensor(array)
        return tensors

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def get_extra_state(self) -> dict[str, int]:
        return {"seed": self._seed, "stream_index": self._stream_index}

    def set_extra_state(self, state: dict[str, int]) -> None:
        self._set_seed(state["seed"])
        self._stream_index = state["stream_index"]
        self._resumed = True

    def close(self, **kwargs: Any) -> None:
        self.vector.close()
        super().close(**kwargs)


def make_gymnasium(
    tasks: list[Task],
    num_envs: int,
    seed: int,
    device: torch.device,
    panorama: bool,
    terminals: bool,
) -> GymnasiumVectorAdapter:
    """Build Gymnasium envs that are stepped sequentially. Env `i` runs task `i` modulo the number of tasks."""
    if num_envs < len(tasks):
        raise InputError(f"num_envs is {num_envs}, but each of the {len(tasks)} tasks requires at least one env")
    task_spaces = []
    keep_float64 = False
    for task in tasks:
        with isolate_global_rng(), make_array_env(task) as env:
            _make_action_spec(env.action_space)  # raises for an unsupported space
            keep_float64 |= probe_env(env, task.spec.id)
            task_spaces.append((env.observation_space, env.action_space))
        if task_spaces[-1] != task_spaces[0]:
            raise InputError(
                f"{task.spec.id!r} and {tasks[0].spec.id!r} differ in their observations or actions; use separate runs"
            )
    factories = [partial(make_array_env, tasks[index % len(tasks)], panorama, terminals) for index in range(num_envs)]
    return GymnasiumVectorAdapter(make_sync_vector_env(factories), tasks[0], seed, device, terminals, keep_float64)


def make_sync_vector_env(factories: Sequence[Callable[[], gymnasium.Env]]) -> SyncVectorEnv:
    """Build the envs with progress reporting, since a simulator may take seconds to start."""
    envs = iter([factory() for factory in track_progress(factories, "building envs")])
    return SyncVectorEnv([partial(next, envs)] * len(factories))


def make_array_env(task: Task, panorama: bool = False, terminals: bool = True, **kwargs: Any) -> gymnasium.Env:
    """Instantiate the task with `kwargs`, and wrap it so that its observations are validated arrays."""
    env = task.make(**kwargs)
    if not task.descriptor.is_grid_world:
        return _nest_entries(_convert_to_arrays(env, task))
    from tire_torchrl.envs.minigrid.missions import MissionRecorder, MissionTokenWrapper, get_mission_space
    from tire_torchrl.envs.minigrid.wrappers import NoTerminationWrapper, PanoramaWrapper, select_entries

    env = env if terminals else NoTerminationWrapper(env)
    recorder = None
    if task.has_mission:
        if get_mission_space(env) is None:
            raise InputError(
                f"a wrapper of {task.spec.id!r} removes the mission's text; omit the wrapper or --missions"
            )
        env = recorder = MissionRecorder(env)
    if isinstance(env.observation_space, spaces.Dict) and "image" in env.observation_space.spaces:
        env = select_entries(env, task)
    env = _convert_to_arrays(env, task)
    if recorder is None:
        return PanoramaWrapper(env) if panorama else _nest_entries(env)
    return MissionTokenWrapper(PanoramaWrapper(env) if panorama else _nest_observation(env), recorder)


def _convert_to_arrays(env: gymnasium.Env, task: Task) -> gymnasium.Env:
    space = env.observation_space
    if is_structured(space) and not task.flatten_observations:
        env = StructuredObservation(env, task.spec.id)
    elif not is_flattenable(space):
        raise InputError(
            f"task {task.spec.id!r} has the observation_space {space}; wrap it to return fixed-size arrays"
        )
    elif not isinstance(space, spaces.Box):
        env = gymnasium.wrappers.FlattenObservation(env)
    return OutputValidator(env, task.spec.id)


def _nest_entries(env: gymnasium.Env) -> gymnasium.Env:
    """Move the entries of a `Dict` under "observation", where they cannot collide with keys such as "reward"."""
    return _nest_observation(env) if isinstance(env.observation_space, spaces.Dict) else env


def _nest_observation(env: gymnasium.Env) -> gymnasium.Env:
    key = _get_observation_key(env.observation_space)
    space = spaces.Dict({key: env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda observation: {key: observation}, space)


def _get_observation_key(space: spaces.Space) -> str:
    return "pixels" if has_image_shape(space.shape or ()) else "observation"


def _make_box_spec(box: spaces.Box, dtype: np.dtype) -> TensorSpec:
    with np.errstate(over="ignore"):
        low, high = (torch.from_numpy(bound.astype(dtype)) for bound in (box.low, box.high))
    if box.is_bounded() and (high - low).isfinite().all():
        return Bounded(low, high, box.shape, dtype=low.dtype)
    return Unbounded(box.shape, dtype=low.dtype)


def _make_action_spec(space: spaces.Space) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(torch.as_tensor(space.nvec))
    if isinstance(space, spaces.MultiBinary):
        return Categorical(2, space.shape)
    if isinstance(space, spaces.Box):
        if not space.is_bounded():
            return Unbounded(space.shape)
        return Bounded(torch.tensor(space.low).float(), torch.tensor(space.high).float(), space.shape)
    raise InputError(
        f"the action space {space} is not supported; wrap the env to take Discrete, MultiDiscrete, MultiBinary or Box "
        "actions"
    )
