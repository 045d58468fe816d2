"""RIDE: rewarding impact-driven exploration."""

from typing import Unpack

from torch import Tensor

from tire_torchrl.models.architectures import RIDE_ENCODER
from tire_torchrl.novelty.gates import EpisodeCounts
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

INVERSE_LOSS_WEIGHT = 0.1
FORWARD_LOSS_WEIGHT = 10.0


class RIDE(LearnedReward):
    """Impact-driven exploration: `norm(phi(s') - phi(s)) / sqrt(N(s'))`, where `N` is an episodic visit count.

    `N` includes the current visit and the start state. Inverse and forward dynamics models train the encoder `phi`.

    Reference: Raileanu and Rocktaschel (2020), "RIDE: Rewarding Impact-Driven Exploration".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        squared_loss: Train on the mean squared error. Otherwise on the error's L2 norm, as the authors' code does.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import RIDE, make_env
        >>> reward = RIDE(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_forward', 'loss_inverse']
    """

    paper_architecture = RIDE_ENCODER

    def __init__(self, in_keys: InKeys, squared_loss: bool = True, **settings: Unpack[LearnedRewardKwargs]) -> None:
        super().__init__(in_keys, **settings)
        self.squared_loss = squared_loss
        self.encoder = self.make_encoder()
        self.visits = EpisodeCounts(len(self.in_keys))
        self.inverse_model = self.make_inverse_model()
        self.forward_model = self.make_forward_model()

    def bonus(self, rollout: Rollout) -> Tensor:
        features, next_features = rollout.encoded(self.encoder)
        return (next_features - features).norm(dim=-1) / self.visits(rollout).sqrt()

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        features, next_features = rollout.encoded(self.encoder)
        errors = self.forward_model(features, rollout) - next_features
        forward_loss = (errors.square() if self.squared_loss else errors.norm(dim=-1)).mean()
        inverse_loss = self.inverse_model(features, next_features, rollout)
        return {"inverse": INVERSE_LOSS_WEIGHT * inverse_loss, "forward": FORWARD_LOSS_WEIGHT * forward_loss}
