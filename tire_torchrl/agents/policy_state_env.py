"""An env that carries a policy's recurrent state from one step to the next."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, TransformedEnv

from tire_torchrl.envs.batched import BatchedEnv


class PolicyStateEnv(TransformedEnv):
    """`env` with an `InitTracker` and `primers`, whose entries are zeros at the start of an episode."""

    def __init__(self, env: EnvBase, primers: Sequence[TensorDictPrimer]) -> None:
        super().__init__(env, Compose(InitTracker(), *primers))
        self.policy_state_keys = {key for primer in primers for key in primer.primers.keys()}  # noqa: SIM118
        self.own_transform_count = 1 + len(primers)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Use the method of a `BatchedEnv`, which TorchRL's would bypass, unless there are other transforms."""
        states = tensordict.get("next", {})
        has_only_state = set(states.keys()) == self.policy_state_keys and "_step" not in tensordict
        is_batched_env = isinstance(self.base_env, BatchedEnv) and len(self.transform) == self.own_transform_count
        if not (has_only_state and is_batched_env):
            return super().step_and_maybe_reset(tensordict)
        transition, next_input = self.base_env.step_and_maybe_reset(tensordict.del_("next"))
        outcome = transition.get("next")
        done = outcome.get("done")
        for key, state in states.items():
            outcome.set(key, state)
            next_input.set(key, state.masked_fill(done.view(-1, *[1] * (state.ndim - 1)), 0))
        outcome.set("is_init", torch.zeros_like(done))
        return transition, next_input.set("is_init", done.clone())
