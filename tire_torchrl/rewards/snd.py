"""SND: self-supervised network distillation."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from tire_torchrl.errors import check_positive
from tire_torchrl.models.architectures import SND_PREDICTOR, SND_TARGET
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

COVARIANCE_LOSS_WEIGHT = 1 / 25
VARIANCE_EPSILON = 1e-4


class SND(LearnedReward):
    """Self-supervised network distillation: `mean((predictor(s') - target(s')) ** 2)`, with a trained target.

    This is SND-VIC: the target minimizes VICReg's loss on the pairs `(s, s')`. Its features therefore keep unit
    variance, and the predictor cannot fit unseen states by predicting a constant.

    Reference: Pechac, Chovanec and Farkas (2024), "Self-supervised network distillation: An effective approach to
    exploration in sparse reward environments".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        max_bonus: The bonus is clipped to this.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import SND, make_env
        >>> reward = SND(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_covariance', 'loss_invariance', 'loss_predictor', 'loss_variance']
    """

    recomputable = True
    paper_architecture = SND_PREDICTOR
    paper_target_architecture = SND_TARGET

    def __init__(self, in_keys: InKeys, max_bonus: float = math.inf, **settings: Unpack[LearnedRewardKwargs]) -> None:
        super().__init__(in_keys, **settings)
        check_positive(max_bonus=max_bonus, allow_infinite=True)
        self.max_bonus = max_bonus
        self.distillation = self.make_distillation(train_target=True, standardize_images=False)

    def bonus(self, rollout: Rollout) -> Tensor:
        return self.distillation(rollout.next_observations).square().mean(-1).clamp(max=self.max_bonus)

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        outputs, next_outputs = (each.flatten(0, 1) for each in rollout.encoded(self.distillation.compute_outputs))
        next_predictions, next_targets = next_outputs.unbind(1)
        views = torch.stack([outputs[:, 1], next_targets])  # [2, step, feature]
        centered = views - views.mean(1, keepdim=True)
        covariances = centered.mT @ centered / max(len(outputs) - 1, 1)
        variances = covariances.diagonal(dim1=1, dim2=2)
        off_diagonal = covariances - variances.diag_embed()
        return {
            "predictor": F.mse_loss(next_predictions, next_targets.detach()),
            "invariance": F.mse_loss(*views),
            "variance": (1 - (variances + VARIANCE_EPSILON).sqrt()).relu().mean(1).sum(),
            "covariance": COVARIANCE_LOSS_WEIGHT * off_diagonal.square().sum() / self.features,
        }
