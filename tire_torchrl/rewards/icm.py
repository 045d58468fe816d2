"""ICM: the intrinsic curiosity module."""

from typing import Unpack

from torch import Tensor

from tire_torchrl.models.architectures import ICM_ENCODER
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

INVERSE_LOSS_WEIGHT = 0.8
FORWARD_LOSS_WEIGHT = 0.2


class ICM(LearnedReward):
    """Intrinsic curiosity: `0.5 * norm(f(phi(s), a) - phi(s')) ** 2`, the error of a forward model `f`.

    An inverse dynamics model trains the encoder `phi`.

    Reference: Pathak et al. (2017), "Curiosity-driven Exploration by Self-supervised Prediction", equations 6 and 7.

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import ICM, make_env
        >>> reward = ICM(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_forward', 'loss_inverse']
    """

    recomputable = True
    paper_architecture = ICM_ENCODER

    def __init__(self, in_keys: InKeys, **settings: Unpack[LearnedRewardKwargs]) -> None:
        super().__init__(in_keys, **settings)
        self.encoder = self.make_encoder()
        self.inverse_model = self.make_inverse_model()
        self.forward_model = self.make_forward_model()

    def bonus(self, rollout: Rollout) -> Tensor:
        return self._compute_forward_error(*rollout.encoded(self.encoder), rollout)

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        features, next_features = rollout.encoded(self.encoder)
        # Detached, since the encoder could otherwise reduce the error by scaling down its features.
        forward_loss = self._compute_forward_error(features.detach(), next_features.detach(), rollout).mean()
        inverse_loss = self.inverse_model(features, next_features, rollout)
        return {"inverse": INVERSE_LOSS_WEIGHT * inverse_loss, "forward": FORWARD_LOSS_WEIGHT * forward_loss}

    def _compute_forward_error(self, features: Tensor, next_features: Tensor, rollout: Rollout) -> Tensor:
        return 0.5 * (self.forward_model(features, rollout) - next_features).square().sum(-1)
