"""Sample complete episodes of a fixed policy, on envs that are built once and then reused."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.evaluation.single_episode import SingleEpisodeWrapper


class Episodes(NamedTuple):
    """One entry per episode."""

    returns: Tensor
    successes: Tensor
    is_done: Tensor
    """False if the episode was interrupted at `max_steps`."""


class EpisodeSampler:
    """Rolls out one episode in each env of `base_env`.

    Args:
        base_env: Envs that nothing else uses.
        env: `base_env` with the transforms that the policy requires.
    """

    def __init__(self, base_env: BatchedEnv, env: EnvBase) -> None:
        self.base_env = base_env
        self.env = env
        self.step_count = 0  # the steps of all calls of `sample`, including those of envs whose episode has ended
        self._initial_states: dict[int, tuple[dict, TensorDictBase]] = {}
        self._wrappers: list[SingleEpisodeWrapper] = []
        if isinstance(vector := getattr(base_env, "vector", None), SyncVectorEnv):
            self._wrappers = [SingleEpisodeWrapper(single_env) for single_env in vector.envs]
            vector.envs[:] = self._wrappers

    def sample(
        self, policy: Callable[[TensorDictBase], TensorDictBase], seed: int, max_steps: int, uses_info: bool
    ) -> Episodes:
        """Start env `i` from `seed + i`. Success is that of `info` if `uses_info`, else MiniGrid's."""
        data = self._reset(seed)
        returns = torch.zeros_like(data["done"], dtype=torch.float64)
        successes = torch.zeros_like(data["done"])
        is_running = torch.ones_like(data["done"])
        for _ in range(max_steps):
            step = self.env.step(policy(data))
            outcome = step["next"]
            returns += outcome["reward"] * is_running
            if uses_info:
                successes |= is_running & outcome["done"] & (outcome[self.base_env.success_key] > 0)
            else:
                successes |= is_running & outcome["terminated"] & (outcome["reward"] > 0)
            is_running &= ~outcome["done"]
            self.step_count += len(is_running)
            if not is_running.any():
                break
            data = self.env.step_mdp(step)
        return Episodes(returns.flatten(), successes.flatten(), ~is_running.flatten())

    def _reset(self, seed: int) -> TensorDictBase:
        """Restore the initial state where the env supports that, which is faster than generating its levels."""
        if seed in self._initial_states:
            state, data = self._initial_states[seed]
            self.base_env.load_state_dict(state)
            return data.clone()
        for wrapper in self._wrappers:
            wrapper.idle = False
        self.base_env.set_seed(seed)
        data = self.env.reset()
        if self.base_env.exact_resume:
            self._initial_states[seed] = copy.deepcopy(self.base_env.state_dict()), data.clone()
        return data
