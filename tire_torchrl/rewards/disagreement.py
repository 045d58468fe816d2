"""Exploration by ensemble disagreement."""

import math
from typing import Unpack

import torch
from torch import Tensor

from tire_torchrl.errors import check_integer
from tire_torchrl.models.architectures import RND_TARGET
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout


class Disagreement(LearnedReward):
    """Ensemble disagreement: `mean(variance_i(f_i(phi(s), a)))`, over forward models `f_i` and a frozen random `phi`.

    On unpredictable transitions all models converge to the mean, so the bonus of noise decays.

    Reference: Pathak, Gandhi and Gupta (2019), "Self-Supervised Exploration via Disagreement".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        models: The ensemble size. Each model trains on a separate bootstrap sample of `1 / models` of the batch.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import Disagreement, make_env
        >>> reward = Disagreement(["observation"], models=3)
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_forward']
    """

    recomputable = True
    paper_architecture = RND_TARGET

    def __init__(self, in_keys: InKeys, models: int = 5, **settings: Unpack[LearnedRewardKwargs]) -> None:
        super().__init__(in_keys, **settings)
        check_integer(2, models=models)
        self.models = models
        self.encoder = self.make_encoder(trainable=False)
        self.forward_models = self.make_forward_model(models)

    def bonus(self, rollout: Rollout) -> Tensor:
        predictions = self.forward_models(self.encoder(rollout.observations), rollout)
        return (predictions - predictions.mean(0)).square_().mean((0, -1))

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        features, next_features = rollout.encoded(self.encoder)
        step_count = rollout.start.numel()
        indices = torch.randint(step_count, (self.models, math.ceil(step_count / self.models)), device=features.device)
        errors = self.forward_models.predict_steps(indices, features, rollout) - next_features.flatten(0, 1)[indices]
        return {"forward": errors.square().mean()}
