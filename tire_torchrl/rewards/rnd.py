"""RND: random network distillation."""

from typing import Unpack

from torch import Tensor

from tire_torchrl.models.architectures import RND_PREDICTOR, RND_TARGET
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout


class RND(LearnedReward):
    """Random network distillation: `mean((predictor(s') - target(s')) ** 2)`, with a frozen random target network.

    The networks receive only the newest frame of a frame stack.

    Reference: Burda et al. (2019), "Exploration by Random Network Distillation".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import RND, make_env
        >>> reward = RND(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_predictor']
    """

    recomputable = True
    paper_architecture = RND_PREDICTOR
    paper_target_architecture = RND_TARGET

    def __init__(self, in_keys: InKeys, **settings: Unpack[LearnedRewardKwargs]) -> None:
        super().__init__(in_keys, **settings)
        self.distillation = self.make_distillation()

    def bonus(self, rollout: Rollout) -> Tensor:
        return self.distillation(rollout.next_observations).square().mean(-1)

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        return {"predictor": self.bonus(rollout).mean()}
