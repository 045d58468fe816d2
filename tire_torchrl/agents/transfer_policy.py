"""C-BET's transfer: a task policy on top of a frozen explorer."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig
from tire_torchrl.agents.distributions import CategoricalHead, GumbelCategorical
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.errors import InputError


class TransferPolicy(ActorCritic):
    """Acts by softmax(task logits + exploration logits), and trains only the task logits.

    Collection writes `explorer_logits`, so training does not run the explorer again.

    Args:
        env: The new task.
        config: The task policy's network.
        explorer: The explorer's network. Load its weights into `self.explorer`.
        explorer_reads_mission: Whether the explorer was trained with missions.
    """

    def __init__(
        self, env: BatchedEnv, config: NetworkConfig, explorer: NetworkConfig, explorer_reads_mission: bool = False
    ) -> None:
        super().__init__(env, config)
        if not isinstance(self.policy, CategoricalHead):
            kind = "continuous" if env.action_spec.dtype.is_floating_point else "multi-discrete"
            raise InputError(f"transfer adds logits, but this task's actions are {kind}; choose a Discrete task")
        self.explorer_config = explorer
        self.explorer = ActorCritic(
            env, explorer, prefix="explorer_", reads_mission=explorer_reads_mission
        ).requires_grad_(False)
        self.in_keys = list(dict.fromkeys(self.in_keys + self.explorer.in_keys))
        self.out_keys = [*self.out_keys, *self.explorer.out_keys[3:], "explorer_logits"]

    def act(self, data: TensorDictBase) -> Distribution:
        with torch.no_grad():
            data.set("explorer_logits", self.explorer.act(data).logits)
        return self._add_explorer_logits(super().act(data), data)

    def write_action(self, data: TensorDictBase, action: Tensor, distribution: Distribution) -> TensorDictBase:
        if self.explorer.history is not None:
            self.explorer.history.append_action(data.set("action", action))
        return super().write_action(data, action, distribution)

    def get_dist(self, data: TensorDictBase) -> Distribution:
        return self._add_explorer_logits(super().get_dist(data), data)

    def _add_explorer_logits(self, task_distribution: Any, data: TensorDictBase) -> Distribution:
        return GumbelCategorical(logits=task_distribution.logits + data.get("explorer_logits"), validate_args=False)
