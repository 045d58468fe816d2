"""DRND: distributional random network distillation."""

from typing import Unpack

import torch
from torch import Tensor

from tire_torchrl.errors import check_integer, check_range
from tire_torchrl.models.architectures import DRND_PREDICTOR, DRND_TARGET
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

MIN_INVERSE_COUNT = 1e-6
MIN_TARGET_VARIANCE = 1e-12


class DRND(LearnedReward):
    """Distributional RND: `alpha * sum((f - mu) ** 2) + (1 - alpha) * sum(sqrt(abs(f ** 2 - mu ** 2) / variance))`.

    `f` is the predictor's output on `s'`, and `mu` and `variance` are the moments of several frozen random targets. The
    sums are over the features. The predictor is trained on a randomly sampled target for each step, so the ratio in
    the second term estimates an inverse visit count. It is clipped to at most 1.

    Reference: Yang et al. (2024), "Exploration and Anti-Exploration with Distributional Random Network Distillation".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        targets: The number of target networks.
        alpha: The weight of the first term.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import DRND, make_env
        >>> reward = DRND(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_predictor']
    """

    recomputable = True
    paper_architecture = DRND_PREDICTOR
    paper_target_architecture = DRND_TARGET

    def __init__(
        self, in_keys: InKeys, targets: int = 5, alpha: float = 0.95, **settings: Unpack[LearnedRewardKwargs]
    ) -> None:
        super().__init__(in_keys, **settings)
        check_integer(2, targets=targets)
        check_range(0, 1, alpha=alpha)
        self.targets = targets
        self.alpha = alpha
        self.distillation = self.make_distillation(target_count=targets)

    def bonus(self, rollout: Rollout) -> Tensor:
        outputs = self.distillation.compute_outputs(rollout.next_observations)
        prediction = outputs[:, :, 0]
        mean = outputs[:, :, 1:].mean(2)
        variance = (outputs[:, :, 1:] - mean[:, :, None]).square().mean(2)
        inverse_count = (prediction.square() - mean.square()).abs() / variance.clamp(min=MIN_TARGET_VARIANCE)
        count_bonus = inverse_count.clamp(MIN_INVERSE_COUNT, 1).sqrt().sum(-1)
        return self.alpha * (prediction - mean).square().sum(-1) + (1 - self.alpha) * count_bonus

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        outputs = self.distillation.compute_outputs(rollout.next_observations).flatten(0, 1)
        step_indices = torch.arange(len(outputs), device=outputs.device)
        target_indices = torch.randint(self.targets, (len(outputs),), device=outputs.device)
        return {"predictor": (outputs[:, 0] - outputs[step_indices, 1 + target_indices]).square().mean()}
