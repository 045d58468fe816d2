"""EpisodicRarity: an episode's first visits, weighted by how few episodes have made them."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from tensordict import NestedKey
from torch import Tensor, nn

from tire_torchrl.errors import check_positive, check_range
from tire_torchrl.models.observation_format import ObservationFormat, ObservationKind
from tire_torchrl.novelty.gates import HashGate
from tire_torchrl.novelty.rarity import CellRarity, compute_rarity
from tire_torchrl.novelty.state_hash import HashKind
from tire_torchrl.novelty.visit_counts import MAX_STATES, VisitCounts
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.transforms.rollout import Rollout

PAIR_WEIGHT = 10.0
STATE_WEIGHT = 1 / 6


class EpisodicRarity(IntrinsicReward):
    """The rarity `1 / sqrt(p(f))` of the rarest feature `f` that a step adds to its episode, or 0 if it adds none.

    `p(f)` is the fraction of all envs' episodes so far that had `f`, and at least 0.001. This method is our own.

    Images and vectors have one feature, their state hash, and its bonus is `1 / sqrt(p) - 1`. A grid of symbols has a
    feature for each cell value and for each pair of a value and a position, and a new state adds a constant.

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        scale: Factor on the intrinsic reward.
        pair_weight: A grid's values have weight 1. A pair's weight is at most 1, and otherwise `pair_weight` times
            the fraction of its position's changes that happened in steps that changed at most two cells.
        state_weight: Intrinsic reward for a grid state that is new in its episode.
        key: The state hash: "auto", any other `key` of `Count`, or a function of a batch of observations.
        max_states: Capacity of the table of episode counts per state.
        observation_kind: Overrides the inferred kind of the observations; see `IntrinsicReward`.
        reward_key: TensorDict key of the task's reward.

    Returns:
        A transform that writes `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import EpisodicRarity, make_env
        >>> env = make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).append_transform(EpisodicRarity(["observation"]))
        >>> env.rollout(8)["next", "intrinsic_reward"].shape
        torch.Size([2, 8, 1])
    """

    episode_count: Tensor

    def __init__(
        self,
        in_keys: Sequence[NestedKey] | NestedKey,
        scale: float = 1.0,
        *,
        pair_weight: float = PAIR_WEIGHT,
        state_weight: float = STATE_WEIGHT,
        key: HashKind | Callable[[Tensor], Tensor] = "auto",
        max_states: int = MAX_STATES,
        observation_kind: ObservationKind | Sequence[ObservationKind] = "auto",
        reward_key: NestedKey = "reward",
    ) -> None:
        super().__init__(in_keys, observation_kind=observation_kind, reward_key=reward_key)
        check_positive(scale=scale)
        check_range(0, pair_weight=pair_weight, state_weight=state_weight)
        self.scale = scale
        self.state_weight = state_weight
        self.gate = HashGate(len(self.in_keys), key)
        self.states = VisitCounts("shared", max_states=max_states)
        self.cell_rarities = nn.ModuleList(CellRarity(pair_weight) for _ in self.in_keys)
        self.add_state("episode_count", torch.tensor(0))

    def bonus(self, rollout: Rollout) -> Tensor:
        episode_counts = self._count_episodes(rollout.start)
        grid_indices = [index for index, format_ in enumerate(self.gate.hasher.formats) if format_.is_grid]
        if not grid_indices:
            return self.scale * self._compute_state_rarity(rollout, episode_counts)
        observations, next_observations = list(rollout.observations), list(rollout.next_observations)
        rarities = []
        for index in grid_indices:
            rarity, is_signal = self._compute_grid_rarity(rollout, index, episode_counts)
            rarities.append(rarity)
            for grids in (observations, next_observations):  # Noise would make every state new.
                grids[index] = grids[index] * is_signal
        states = dataclasses.replace(rollout, observations=(*observations,), next_observations=(*next_observations,))
        return self.scale * (torch.stack(rarities).amax(0) + self.state_weight * self.gate(states))

    def _count_episodes(self, start: Tensor) -> Tensor:
        """The episodes `[time]` so far. While frozen, each env's running episode is the only new one."""
        if not self.update_state:
            return (self.episode_count + 1).expand(start.shape[1])
        episode_counts = self.episode_count + start.sum(0).cumsum(0)
        self.episode_count = episode_counts[-1]
        return episode_counts

    def _compute_state_rarity(self, rollout: Rollout, episode_counts: Tensor) -> Tensor:
        start_hashes, next_hashes = self.gate.hash_states(rollout)
        is_first_visit = self.gate.visited(start_hashes, next_hashes, rollout.start)
        # Each step is counted as two: its start state if it has one, then its next state.
        hashes = torch.stack([start_hashes.where(rollout.start, next_hashes), next_hashes], -1).flatten(1)
        is_counted = torch.stack([rollout.start, is_first_visit], -1).flatten(1)
        return is_first_visit * (compute_rarity(self.states(hashes, is_counted)[:, 1::2], episode_counts) - 1)

    def _compute_grid_rarity(self, rollout: Rollout, index: int, episode_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rarity `[env, time]`, and a mask `[time, ...]` of the grid without its noise."""
        format_ = self.gate.hasher.formats[index]
        mask = self.gate.hasher.channel_masks[index]
        cells = dataclasses.replace(
            rollout,
            observations=(_to_cells(mask(rollout.observations[index]), format_),),
            next_observations=(_to_cells(mask(rollout.next_observations[index]), format_),),
        )
        rarity, is_signal = self.cell_rarities[index](cells, episode_counts)
        trailing_shape = (*format_.shape[-3:-1], 1) if format_.channel_axis == -1 else format_.shape[-2:]
        return rarity, is_signal.view(-1, *[1] * (len(format_.shape) - len(trailing_shape)), *trailing_shape)


def _to_cells(grids: Tensor, format_: ObservationFormat) -> Tensor:
    """Reshape grids to `[env, time, position, channel]`."""
    return format_.to_channels_first(grids.flatten(0, 1)).flatten(2).mT.unflatten(0, grids.shape[:2])
