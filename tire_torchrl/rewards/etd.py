"""ETD: episodic novelty through temporal distance."""

import functools
import math
from typing import Unpack

import torch
from torch import Tensor

from tire_torchrl.errors import check_range
from tire_torchrl.models.architectures import ETD_ENCODER
from tire_torchrl.models.networks import MLP
from tire_torchrl.novelty.episodic_memory import DEFAULT_EPISODE_CAPACITY
from tire_torchrl.novelty.nearest_neighbors import EpisodicNeighbors, compute_squared_distances
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

CONTRASTIVE_GROUP_SIZE = 128  # the (state, future) pairs in one InfoNCE problem


class ETD(LearnedReward):
    """Episodic temporal distance: `min_i d(s_i, s')` over the episode's states `s_i`.

    `d` is a learned quasimetric. It is trained by symmetric InfoNCE on `potential(y) - d(x, y)`, where `y` is sampled
    from the discounted future of `x`.

    Reference: Jiang et al. (2025), "Episodic Novelty Through Temporal Distance".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        gamma: The discount of that future, which is truncated at the end of the episode and of the loss's batch.
        memory: The capacity of each env's episodic memory, in states. Beyond it, the oldest are evicted.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import ETD, make_env
        >>> reward = ETD(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_contrast']
    """

    loss_requires_sequences = True
    paper_architecture = ETD_ENCODER

    def __init__(
        self,
        in_keys: InKeys,
        gamma: float = 0.99,
        memory: int = DEFAULT_EPISODE_CAPACITY,
        **settings: Unpack[LearnedRewardKwargs],
    ) -> None:
        super().__init__(in_keys, **settings)
        check_range(0.01, 0.9999, gamma=gamma)
        self.gamma = gamma
        self.neighbors = EpisodicNeighbors(memory)
        self.encoder = self.make_encoder()
        self.potential = MLP(self.width, self.next_seed())

    def bonus(self, rollout: Rollout) -> Tensor:
        return self.neighbors(*rollout.encoded(self.encoder), rollout, compute_quasimetric)[..., 0]

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        features, next_features = (encoded.flatten(0, 1) for encoded in rollout.encoded(self.encoder))
        group_count = max(1, len(features) // CONTRASTIVE_GROUP_SIZE)
        indices = torch.randperm(len(features), device=features.device)
        indices = indices[: group_count * CONTRASTIVE_GROUP_SIZE].view(group_count, -1)
        futures = next_features[self.sample_future_steps(rollout)[indices]]
        logits = self.potential(futures, 1) - compute_quasimetric(features[indices], futures).float()
        log_probabilities = logits.log_softmax(1) + logits.log_softmax(2)  # [group, future, state]
        return {"contrast": -0.5 * log_probabilities.diagonal(dim1=1, dim2=2).mean()}

    def sample_future_steps(self, rollout: Rollout) -> Tensor:
        """For each step of the flattened rollout, one `k >= 0` steps later in its episode, with weight `gamma ** k`."""
        episode = rollout.start.flatten().cumsum(0)
        index = torch.arange(len(episode), device=episode.device)
        remaining_steps = torch.searchsorted(episode, episode, right=True) - index
        quantile = torch.rand(len(index), device=index.device) * (1 - self.gamma**remaining_steps)
        return index + ((-quantile).log1p() / math.log(self.gamma)).long().minimum(remaining_steps - 1)


def compute_quasimetric(origins: Tensor, goals: Tensor) -> Tensor:
    """`[batch, goal, origin]`: `max(relu(origin - goal))` on the first half of the features, plus L2 on the second."""
    half = origins.shape[-1] // 2
    if torch.is_grad_enabled():  # backpropagate through the maximal feature only
        argmax = (origins.detach()[:, None, :, :half] - goals.detach()[:, :, None, :half]).max(-1).indices
        difference = origins.mT.gather(1, argmax) - goals.gather(2, argmax)
    else:  # one feature at a time, which fits in the CPU cache
        origin_columns = origins.movedim(-1, 0)[:half, :, None].contiguous()
        differences = map(torch.sub, origin_columns, goals.movedim(-1, 0)[..., None])
        difference = functools.reduce(Tensor.clamp_min_, differences)
    return difference.relu() + (compute_squared_distances(origins[..., half:], goals[..., half:]) + 1e-8).sqrt()
