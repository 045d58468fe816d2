"""TorchRL's `SACLoss`, on the features of an encoder that the policy and the critics share."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss

from tire_torchrl.agents.sac import SACAgent

CRITIC_COUNT = 2


class SharedEncoderSACLoss(SACLoss):
    """TorchRL's `SACLoss` with two new critics and the squared error. Only the critics' loss trains the encoder.

    Its parameters include those of `agent`. Actions are normalized, so the entropy does not depend on their unit.

    Args:
        agent: The encoder and the policy.
        alpha: The initial entropy coefficient.
        target_entropy: The entropy per action dimension for which the coefficient is tuned.
    """

    def __init__(self, agent: SACAgent, alpha: float, target_entropy: float) -> None:
        policy = TensorDictModule(agent.policy, ["features"], ["loc", "scale"])
        actor = ProbabilisticActor(policy, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
        critics = [
            TensorDictModule(agent.make_critic(), ["features", "action"], ["state_action_value"])
            for _ in range(CRITIC_COUNT)
        ]
        super().__init__(
            actor,
            critics,
            num_qvalue_nets=CRITIC_COUNT,
            loss_function="l2",
            alpha_init=alpha,
            target_entropy=target_entropy * agent.action_size,
        )
        self.agent = agent

    def forward(self, sample: TensorDictBase) -> TensorDictBase:
        """Return the loss terms of a replay sample, and write its absolute `td_error`."""
        inputs = sample.copy()
        inputs.set("action", self.agent.normalize_action(sample.get("action")))
        inputs.set("features", self.agent.encode(sample))
        with torch.no_grad():
            inputs.set(("next", "features"), self.agent.encode(sample.get("next")))
        terms = super().forward(inputs)
        sample.set("td_error", inputs.get("td_error"))
        return terms

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the policy's loss on detached features."""
        return super().actor_loss(tensordict.detach())
