"""A run's trained policy, for use outside `tire`."""

from contextlib import AbstractContextManager

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase, ExplorationType, exploration_type, set_exploration_type

from tire_torchrl.agents.actor_critic import ActorCritic
from tire_torchrl.agents.agent57.recurrent_q import Agent57Policy
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.factory import make_env
from tire_torchrl.errors import InputError, MissingKeyError
from tire_torchrl.evaluation.saved_agent import SavedAgent


class TrainedPolicy(TensorDictModuleBase):
    """The agent of `saved`, built for `env`, which selects actions according to TorchRL's exploration type."""

    in_keys: list[NestedKey]
    out_keys: list[NestedKey]

    def __init__(self, saved: SavedAgent, env: BatchedEnv) -> None:
        super().__init__()
        self.agent = saved.build(env).requires_grad_(False).eval()
        self.in_keys = list(self.agent.in_keys)
        self.out_keys = list(self.agent.out_keys)

    def add_env_transforms(self, env: EnvBase) -> EnvBase:
        """Return `env` with the transforms that carry and reset the recurrent state, if the policy has any."""
        return self.agent.add_env_transforms(env)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        self._check_inputs(data)
        if exploration_type() in (None, ExplorationType.RANDOM):
            return self.agent(data)
        if isinstance(self.agent, ActorCritic):
            distribution = self.agent.act(data)
            return self.agent.write_action(data, distribution.mode, distribution)
        if isinstance(self.agent, Agent57Policy):
            return self.agent.act_greedily(data)
        return self.agent(data)  # TorchRL's own modules read the exploration type.

    def _check_inputs(self, data: TensorDictBase) -> None:
        if data.ndim != 1:
            raise InputError(
                f"the policy's input has batch size {list(data.shape)}; pass one step of [num_envs], as make_env gives"
            )
        missing_keys = [key for key in self.in_keys if data.get(key, None) is None]
        if missing_keys:
            raise MissingKeyError(
                f"the policy's input lacks {missing_keys}; use an env with the observations of training, "
                "and for a recurrent policy, policy.add_env_transforms(env)"
            )


def set_deterministic(deterministic: bool) -> AbstractContextManager[None]:
    """Return a context in which a `TrainedPolicy` takes greedy actions if `deterministic`, and otherwise samples."""
    return set_exploration_type(ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM)


def make_spec_env(saved: SavedAgent, device: str | torch.device = "cpu") -> BatchedEnv:
    """Make an env with the observation and action specs that `saved` was trained on."""
    return make_env(saved.config.task.split(",")[0], device=device, engine=False, **saved.config.env_options)
