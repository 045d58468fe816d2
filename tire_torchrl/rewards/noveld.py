"""NovelD: the novelty difference."""

from typing import Unpack

from torch import Tensor

from tire_torchrl.errors import check_range
from tire_torchrl.models.architectures import NOVELD_PREDICTOR, NOVELD_TARGET
from tire_torchrl.novelty.gates import HashGate
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout


class NovelD(LearnedReward):
    """Novelty difference: `max(n(s') - alpha * n(s), 0)` on the first visit to `s'` in an episode.

    The novelty `n` is the L2 norm of RND's prediction error.

    Reference: Zhang et al. (2021), "NovelD: A Simple yet Effective Exploration Criterion", equation 2.

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        alpha: The coefficient of the previous state's novelty.
        squared_loss: Train on the mean squared error. Otherwise on the error's L2 norm, as the authors' code does.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import NovelD, make_env
        >>> reward = NovelD(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_predictor']
    """

    paper_architecture = NOVELD_PREDICTOR
    paper_target_architecture = NOVELD_TARGET

    def __init__(
        self, in_keys: InKeys, alpha: float = 0.5, squared_loss: bool = True, **settings: Unpack[LearnedRewardKwargs]
    ) -> None:
        super().__init__(in_keys, **settings)
        check_range(0, alpha=alpha)
        self.alpha = alpha
        self.squared_loss = squared_loss
        self.distillation = self.make_distillation()
        self.gate = HashGate(len(self.in_keys))

    def bonus(self, rollout: Rollout) -> Tensor:
        novelty, next_novelty = (errors.norm(dim=-1) for errors in rollout.encoded(self.distillation))
        return (next_novelty - self.alpha * novelty).clamp(min=0) * self.gate(rollout)

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        errors = self.distillation(rollout.next_observations)
        return {"predictor": (errors.square() if self.squared_loss else errors.norm(dim=-1)).mean()}
