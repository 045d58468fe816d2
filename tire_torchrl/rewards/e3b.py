"""E3B: exploration via elliptical episodic bonuses."""

from collections.abc import Sequence
from typing import Unpack

from torch import Tensor

from tire_torchrl.models.architectures import DEFAULT_ARCHITECTURE
from tire_torchrl.novelty.inverse_covariance import InverseCovariance
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

DEFAULT_FEATURE_SIZE = 128
SINE_FREQUENCY = 5.0


class E3B(LearnedReward):
    """Elliptical episodic bonus: `phi(s')^T C^-1 phi(s')`, with `C = ridge * I + sum(phi phi^T)`.

    The sum is over the episode's earlier states. An inverse dynamics model trains the encoder `phi`.

    The default encoder ends in `sin(5x)`. Without it the features are nearly linear in the observation, so a few steps
    with a MiniGrid key carried would remove the bonus of every observation that contains the key. With
    `architecture="paper"` there is no sine.

    Reference: Henaff et al. (2022), "Exploration via Elliptical Episodic Bonuses".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        ridge: The regularizer of `C`. The bonus of a new feature direction is inversely proportional to it.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import E3B, make_env
        >>> reward = E3B(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_inverse']
    """

    paper_architecture = DEFAULT_ARCHITECTURE

    def __init__(self, in_keys: InKeys, ridge: float = 0.1, **settings: Unpack[LearnedRewardKwargs]) -> None:
        settings.setdefault("features", DEFAULT_FEATURE_SIZE)
        super().__init__(in_keys, **settings)
        self.encoder = self.make_encoder()
        self.inverse_model = self.make_inverse_model()
        self.inverse_covariance = InverseCovariance(ridge)

    def compute_features(self, observations: Sequence[Tensor]) -> Tensor:
        features = self.encoder(observations)
        has_sine = self._custom_encoder is None and self.architecture == "default"
        return (SINE_FREQUENCY * features).sin() if has_sine else features

    def bonus(self, rollout: Rollout) -> Tensor:
        return self.inverse_covariance(*rollout.encoded(self.compute_features), rollout)

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        return {"inverse": self.inverse_model(*rollout.encoded(self.compute_features), rollout)}
