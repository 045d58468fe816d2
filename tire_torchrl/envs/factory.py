"""Build a batched TorchRL env from a task id."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, get_args

import torch
from gymnasium.vector import SyncVectorEnv

from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.gymnasium import make_gymnasium
from tire_torchrl.envs.info import InfoReader, find_info_names
from tire_torchrl.envs.noisy_tv import NOISE_ACTION, NoiseMode, NoisyTV
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT, isolate_global_rng
from tire_torchrl.envs.tasks import Task, WrapperFactory, find_tasks
from tire_torchrl.errors import InputError, check_choice, check_range
from tire_torchrl.resources import check_allocations, get_memory_limits

DEFAULT_LEVEL_COUNT = 1024
DEFAULT_LEVEL_REFRESH = 16_384


def make_env(
    task: str | Sequence[str],
    num_envs: int = 1,
    seed: int = 0,
    device: str | torch.device = "cpu",
    panorama: bool = False,
    *,
    terminals: bool = True,
    engine: bool = True,
    levels: int = DEFAULT_LEVEL_COUNT,
    level_refresh: int = DEFAULT_LEVEL_REFRESH,
    noisy_tv: NoiseMode | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperFactory] = (),
    flatten_observations: bool = False,
    missions: bool | None = None,
    info_keys: Sequence[str] | None = None,
) -> BatchedEnv:
    """Build a TorchRL env that steps `num_envs` copies of a task.

    Args:
        task: A Gymnasium id, or several with equal spaces, as a list or as "A,B,C".
        num_envs: The number of envs that step together.
        seed: Env `i` starts in the level of Gymnasium's `reset(seed=seed + i)`. Later levels come from a seed stream
            that is specific to `seed`.
        device: The device of the env's tensors.
        panorama: Add MiniGrid's `panorama`, `[4, 7, 7, 3]`: the views to the east, south, west and north.
        terminals: If false, no step is terminal, as pre-training requires. A MiniGrid episode continues to its step
            limit, with no reward after the step that would have ended it. Other tasks are truncated instead.
        engine: Whether to run MiniGrid on the batched engine, if that supports the task, and Atari on ALE's vector
            env. Otherwise Farama's single envs are stepped sequentially.
        levels: The size of the engine's level pool. Every episode gets a new level until the pool is full.
        level_refresh: The number of agent steps between replacements of the pool's oldest level. With 0, no level is
            reused.
        noisy_tv: Cover the farthest row of MiniGrid's view with noise that changes "always", or on an "action".
            With the suffix "-objects", it shows all of MiniGrid's objects instead of colored floor.
        env_kwargs: Arguments of `gymnasium.make`.
        wrappers: Gymnasium wrappers for each env, the innermost first: classes, functions of an env, or their
            "module:Class" names. With any, `engine` is off.
        flatten_observations: Convert a Dict or Tuple observation to one vector.
        missions: Add MiniGrid's `mission` as tokens. By default, only tasks that require it have it, such as Fetch and
            BabyAI.
        info_keys: Scalars of `info` to return as the columns of `("next", "info_values")`, with NaN where one is
            absent. With any, `engine` is off. Unless this is None, single envs also return `("next", "info_success")`:
            `info["is_success"]` or `info["success"]` as 1 or 0, and -1 where both are absent.

    Returns:
        An env with batch size `[num_envs]`. Discrete actions are integers. The env's `observation_key` names the
        policy's input: "pixels" for an image, and "observation" otherwise. For a Dict or Tuple space, that entry is
        a TensorDict. The env's `counted_keys` are the `in_keys` for a bonus: every array except `desired_goal`.

    Example:
        >>> from tire_torchrl import make_env
        >>> env = make_env("MiniGrid-DoorKey-8x8-v0", num_envs=4)
        >>> env.rollout(10)["observation"].shape
        torch.Size([4, 10, 7, 7, 3])
    """
    check_range(1, num_envs=num_envs, levels=levels)
    check_range(0, level_refresh=level_refresh)
    check_range(0, 2 * TRAINING_SEED_LIMIT - num_envs, seed=seed)
    device = resolve_device(device)
    tasks = find_tasks(task, env_kwargs, wrappers, flatten_observations, missions)
    engine = engine and not (wrappers or info_keys)
    task_id = tasks[0].spec.id
    is_grid_world = tasks[0].descriptor.is_grid_world
    if noisy_tv is not None:
        check_choice("noisy_tv", noisy_tv, get_args(NoiseMode))
    if (panorama or noisy_tv) and not is_grid_world:
        option = "panorama" if panorama else "noisy TV"
        raise InputError(f"only MiniGrid has a {option}, and {task_id!r} is not a MiniGrid task; omit the option")
    # ALE and MiniGrid are imported on demand, so that a task loads only the simulator that it needs.
    env: BatchedEnv | None = None
    if tasks[0].game is not None:
        from tire_torchrl.envs.atari.emulator import make_atari

        _check_envs_fit(tasks[0], num_envs)
        env = make_atari(tasks, num_envs, seed, device, terminals, threaded=engine)
    elif is_grid_world and engine:
        from tire_torchrl.envs.minigrid.engine import MiniGridEngine
        from tire_torchrl.envs.minigrid.levels import LevelGenerator, LevelPool, is_engine_supported

        farama_envs = [task.make().unwrapped for task in tasks]
        if is_engine_supported(tasks, farama_envs, terminals):
            generator = LevelGenerator(farama_envs, panorama, tasks[0].has_mission)
            level_bytes = sum(tensor.nbytes for tensor in generator.allocate_levels(1))
            # Each env has its current level, and a copy during a reset.
            allocations = {f"num_envs {num_envs}": 2 * num_envs * level_bytes}
            allocations[f"levels {max(levels, num_envs)}"] = max(levels, num_envs) * level_bytes
            check_allocations(allocations, get_memory_limits(device))
            pool = LevelPool(generator, max(levels, num_envs), level_refresh, device)
            env = MiniGridEngine(tasks[0], pool, num_envs, seed, device, terminals)
    if env is None:
        _check_envs_fit(tasks[0], num_envs)
        env = make_gymnasium(tasks, num_envs, seed, device, panorama, terminals)
    if noisy_tv is not None and not env.has_minigrid_encoding:
        raise InputError(f"a wrapper of {task_id!r} replaces the view that noisy_tv modifies; omit the option")
    if noisy_tv is not None and noisy_tv.startswith("action") and env.action_spec.n <= NOISE_ACTION:
        raise InputError(f"noisy_tv={noisy_tv!r} requires action {NOISE_ACTION}, which {task_id!r} lacks; use 'always'")
    if noisy_tv is not None:
        env.noisy_tv = NoisyTV(noisy_tv, num_envs, seed).to(device)
    if info_keys is not None and isinstance(vector := getattr(env, "vector", None), SyncVectorEnv):
        env.set_info_reader(InfoReader(vector.envs, info_keys))
    return env


def has_engine_rule(task: Task) -> bool:
    """Whether `task` is one of the MiniGrid tasks that the engine implements with a `Rule`."""
    if not task.descriptor.is_grid_world:
        return False
    from tire_torchrl.envs.minigrid.rules import find_rule

    with isolate_global_rng(), task.make() as env:
        rule = find_rule(env.unwrapped)
    return rule is not None


def check_info_keys(task: Task, info_keys: Sequence[str]) -> None:
    """Raise if one of `info_keys` does not occur in the `info` of a random episode."""
    with isolate_global_rng(), closing(make_single_envs(task, 1)) as env:
        names = find_info_names(env.vector.envs[0], lambda found: found.issuperset(info_keys))
    if missing := [name for name in info_keys if name not in names]:
        raise InputError(
            f"--log-info {missing[0]} is not in the info of {task.spec.id}, which had {sorted(names)} in a random "
            "episode; report it at least on each episode's last step, or omit it"
        )


def make_single_envs(task: Task, num_envs: int, noisy_tv: NoiseMode | None = None, seed: int = 0) -> BatchedEnv:
    """Build the task's original envs, with its `env_kwargs` and `wrappers`, for evaluation or rendering."""
    options: dict[str, Any] = {"noisy_tv": noisy_tv, "env_kwargs": task.env_kwargs, "wrappers": task.wrappers}
    return make_env(
        task.spec.id,
        num_envs,
        seed,
        engine=False,
        info_keys=(),
        flatten_observations=task.flatten_observations,
        missions=task.has_mission,
        **options,
    )


def _check_envs_fit(task: Task, num_envs: int) -> None:
    check_allocations({f"num_envs {num_envs}": num_envs * task.descriptor.env_bytes}, get_memory_limits())


def resolve_device(name: str | torch.device) -> torch.device:
    """Parse a device name, and raise if the device is unsupported or unavailable."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; use 'cpu', 'cuda' or 'cuda:N'") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device {str(device)!r} is not supported; use 'cpu', 'cuda' or 'cuda:N'")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {str(device)!r} is missing: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "devices; use 'cpu', or install a CUDA build of torch on a machine with a GPU"
        )
    return device
