"""RE3: state entropy with a random encoder."""

from typing import Unpack

import torch
from torch import Tensor

from tire_torchrl.errors import check_integer, check_range
from tire_torchrl.models.architectures import RE3_ENCODER
from tire_torchrl.models.observation_normalizer import MAX_STANDARD_SCORE
from tire_torchrl.models.running_statistics import DecayingMoments
from tire_torchrl.novelty.input_statistics import VectorStandardizer
from tire_torchrl.novelty.nearest_neighbors import RecentNeighbors
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

MIN_DISTANCE_STD = 1e-6


class RE3(LearnedReward):
    """State entropy: `log(1 + norm(phi(s') - y))`, where `y` is the k-th nearest neighbor among recent states.

    The encoder `phi` is random and frozen, so the loss has no terms.

    Reference: Seo et al. (2021), "State Entropy Maximization with Random Encoders for Efficient Exploration".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        k: The rank of the neighbor. With fewer than `k` stored states, the farthest one is used.
        memory: The number of recent states that are stored, over all envs and episodes.
        average_neighbors: Use the mean distance to the `k` nearest neighbors, as the authors do on MiniGrid.
        normalize_distance: Divide the distance by its running standard deviation, as they also do.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import RE3, make_env
        >>> reward = RE3(["observation"], k=5)
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> batch["next", "intrinsic_reward"].shape
        torch.Size([2, 8, 1])
    """

    paper_architecture = RE3_ENCODER

    def __init__(
        self,
        in_keys: InKeys,
        k: int = 3,
        memory: int = 4096,
        average_neighbors: bool = False,
        normalize_distance: bool = False,
        **settings: Unpack[LearnedRewardKwargs],
    ) -> None:
        super().__init__(in_keys, **settings)
        check_integer(k=k)
        check_range(k + 1, memory=memory)
        self.k = k
        self.average_neighbors = average_neighbors
        self.distance_moments = DecayingMoments() if normalize_distance else None
        self.encoder = self.make_encoder(trainable=False)
        # No loss updates the default encoder's normalizer, so without `calibrate` it would get raw units.
        self.standardizer = VectorStandardizer(len(self.in_keys), MAX_STANDARD_SCORE, online_only=True)
        self.neighbors = RecentNeighbors(memory)

    def bonus(self, rollout: Rollout) -> Tensor:
        observations = rollout.next_observations
        features = self.encoder(self.standardizer(observations) if self._custom_encoder is None else observations)
        distances = self.neighbors(features, self.k).nan_to_num(posinf=torch.nan).sqrt()
        distance = distances.nanmean(-1).nan_to_num() if self.average_neighbors else distances.nan_to_num().amax(-1)
        if self.distance_moments is not None:
            _, std = self.distance_moments(distance, distance.new_full(distance.shape[1:], torch.inf))
            distance = distance / std.where(std > MIN_DISTANCE_STD, 1)
        return distance.log1p()
