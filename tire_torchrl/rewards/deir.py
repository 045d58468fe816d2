"""DEIR: a discriminative-model-based episodic intrinsic reward."""

from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from tire_torchrl.models.architectures import DEIR_ENCODER
from tire_torchrl.models.dynamics import encode_actions
from tire_torchrl.models.networks import GRU, MLP
from tire_torchrl.novelty.episodic_memory import DEFAULT_EPISODE_CAPACITY
from tire_torchrl.novelty.nearest_neighbors import EpisodicNeighbors, compute_squared_distances
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

HISTORY_DISTANCE_EPSILON = 1e-6


class DEIR(LearnedReward):
    """Discriminative episodic reward: `min_i norm(phi(s_i) - phi(s')) ** 2 / (norm(h_(i-1) - h) + 1e-6)`.

    The minimum is over the episode's states `s_i`. `h` is the state of a GRU over the episode so far, and 0 before its
    start. A discriminator between true and false next states trains the encoder `phi` and the GRU.

    Reference: Wan et al. (2023), "DEIR: Efficient and Robust Exploration through Discriminative-Model-Based Episodic
    Intrinsic Rewards".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        memory: The capacity of each env's episodic memory, in states. Beyond it, the oldest are evicted.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import DEIR, make_env
        >>> reward = DEIR(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_discriminator']
    """

    loss_requires_sequences = True
    history: Tensor
    paper_architecture = DEIR_ENCODER

    def __init__(
        self, in_keys: InKeys, memory: int = DEFAULT_EPISODE_CAPACITY, **settings: Unpack[LearnedRewardKwargs]
    ) -> None:
        super().__init__(in_keys, **settings)
        self.encoder = self.make_encoder()
        self.gru = GRU(self.next_seed())
        self.discriminator = MLP(self.width, self.next_seed())
        self.neighbors = EpisodicNeighbors(memory)
        self.add_env_state("history", 0, dtype=torch.float32)

    def bonus(self, rollout: Rollout) -> Tensor:
        features, next_features = rollout.encoded(self.encoder)
        initial_history = self.history if self.history.numel() else torch.zeros_like(features[:, 0])
        history = self._compute_histories(features, rollout.start, initial_history)
        previous_history = torch.cat([initial_history[:, None], history[:, :-1]], 1) * ~rollout.start[..., None]
        self.history = history[:, -1].clone()
        stored = torch.cat([features, previous_history], -1)
        queries = torch.cat([next_features, history], -1)
        return self.neighbors(stored, queries, rollout, _compute_distance_ratios)[..., 0]

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        features, next_features = rollout.encoded(self.encoder)
        history = self._compute_histories(features, rollout.start, torch.zeros_like(features[:, 0]))
        history = history.flatten(0, 1).repeat(2, 1)
        action = encode_actions(rollout, self.choices)[0].flatten(0, 1).repeat(2, 1)
        positives = next_features.flatten(0, 1)
        negatives = positives[torch.randperm(len(positives), device=positives.device)]
        (next_history,) = self.gru([torch.cat([positives, negatives])], history)
        logits = self.discriminator(torch.cat([history, next_history, action], 1), 1)
        positive_logits, negative_logits = logits[:, 0].chunk(2)
        is_valid = ~torch.isclose(positives, negatives, atol=1e-5).all(1)
        negative_loss = (F.softplus(negative_logits) * is_valid).sum() / is_valid.sum().clamp(min=1)
        return {"discriminator": 0.5 * (F.softplus(-positive_logits).mean() + negative_loss)}

    def _compute_histories(self, features: Tensor, start: Tensor, initial_history: Tensor) -> Tensor:
        """The GRU state `[env, time, size]` after each step's `features`."""
        return torch.stack(self.gru(features.unbind(1), initial_history, (~start)[..., None].unbind(1)), 1)


def _compute_distance_ratios(stored: Tensor, queries: Tensor) -> Tensor:
    feature_distances, history_distances = map(compute_squared_distances, stored.chunk(2, -1), queries.chunk(2, -1))
    return feature_distances.div_(history_distances.sqrt_().add_(HISTORY_DISTANCE_EPSILON))
