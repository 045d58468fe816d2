"""The rarity `1 / sqrt(p)` of features that are new in an episode, where `p` is the fraction of episodes with them."""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.static_shapes import find_candidates, has_static_shapes
from tire_torchrl.transforms.rollout import Rollout
from tire_torchrl.transforms.state import Stateful

MIN_EPISODE_FRACTION = 1e-3
MAX_CELL_VALUE_COUNT = 255  # further cell values share the id 0, which bounds the memory per env
MAX_LOCAL_CHANGE_COUNT = 2  # a step is local if it changes at most this many cells, as moving one object does
# A position is noise if its effective number of values exceeds both this and this multiple of the median.
MAX_VALUES_PER_POSITION = 32
MAX_VALUES_OVER_MEDIAN = 3
MAX_CHUNK_ELEMENT_COUNT = 2**20  # bounds the temporaries, at one element per cell of each step
MAX_CHUNK_LENGTH = 64
EPISODE_STAMP = 2**35  # exceeds the number of cells in an episode's observations


def compute_rarity(feature_episode_counts: Tensor, episode_counts: Tensor) -> Tensor:
    """`1 / sqrt(p)` for `p = feature_episode_counts / episode_counts`, with `p` at least `MIN_EPISODE_FRACTION`."""
    return (feature_episode_counts / episode_counts).clamp_(MIN_EPISODE_FRACTION, 1).rsqrt_()


class _Observations(NamedTuple):
    """The start states and next states of a chunk, one per row and in the order of time."""

    envs: Tensor
    steps: Tensor
    is_next: Tensor
    row_counts: list[int]
    """The number of rows of each step."""


class _NewFeatures(NamedTuple):
    """The cells of `_Observations` that may have a feature that is new in its episode."""

    rows: Tensor
    columns: Tensor
    table_index: Tensor
    """The entry in a flattened table `[time, feature]`."""
    is_rewarded: Tensor


class CellRarity(Stateful):
    """The rarity of a grid's features: each cell value, and each pair of a cell value and its position.

    A cell value gets an id when it first occurs. With `P` positions, feature `id * (P + 1)` is the value at any
    position, and the next `P` features are its pairs.

    Each occurrence of a feature has a stamp that increases with the episode and decreases within it. An occurrence is
    therefore the first of its episode if its stamp is the largest so far.

    A position that has far more common values than the others is noise. Its cells yield no bonus, and
    do not make a value known.

    Args:
        pair_weight: A pair's weight is this times the fraction of its position's changes that were local, and at most
            1. In an egocentric view, that selects the positions where the agent interacts with objects.
    """

    value_hashes: Tensor
    feature_episode_counts: Tensor
    change_counts: Tensor
    episode_index: Tensor
    max_stamps: Tensor

    def __init__(self, pair_weight: float) -> None:
        super().__init__()
        self.pair_weight = pair_weight
        # Entry i belongs to id i + 1. Unused entries are 0.
        self.add_state("value_hashes", torch.zeros(MAX_CELL_VALUE_COUNT, dtype=torch.int64))
        self.add_state("feature_episode_counts", torch.zeros(0, dtype=torch.int64))
        self.add_state("change_counts", torch.zeros(2, 1, dtype=torch.int64))  # [local or all, position]
        self.add_env_state("episode_index")
        self.add_env_state("max_stamps", 0)  # for each feature

    def forward(self, rollout: Rollout, episode_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the largest weighted rarity `[env, time]` among each step's new features, or 0 if there is none, and
        whether each position is a signal rather than noise, `[time, position]`.

        Args:
            rollout: Its only observation is the grid, `[env, time, position, channel]`.
            episode_counts: `[time]`, the number of episodes that have started in all envs.
        """
        hashes, next_hashes = rollout.encoded(_hash_cells)
        chunk_length = max(1, min(MAX_CHUNK_LENGTH, MAX_CHUNK_ELEMENT_COUNT // hashes[:, 0].numel()))
        inputs = hashes, next_hashes, rollout.start, rollout.episode_step, episode_counts[None]
        chunks = zip(*(tensor.split(chunk_length, 1) for tensor in inputs), strict=True)
        rarities, is_signal = zip(*starmap(self._process_chunk, chunks), strict=True)
        return torch.cat(rarities, 1), torch.cat(is_signal)

    def _process_chunk(
        self, hashes: Tensor, next_hashes: Tensor, start: Tensor, episode_step: Tensor, episode_counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        env_count, step_count, position_count = hashes.shape
        episodes = self.episode_index[:, None] + start.cumsum(1)
        self.episode_index = episodes[:, -1]
        is_present = torch.cat([start.t(), torch.ones_like(start.t())], 1).view(2 * step_count, env_count)
        phases, envs = find_candidates(is_present)
        steps, is_next, is_valid = phases // 2, phases % 2, is_present[phases, envs]
        row_counts = [2 * env_count] * step_count if has_static_shapes() else (env_count + start.sum(0)).tolist()
        observations = _Observations(envs, steps, is_next, row_counts)
        rows = (is_next * env_count + envs) * step_count + steps
        ids = self._assign_ids(torch.cat([hashes, next_hashes]).flatten(0, 1).index_select(0, rows), is_valid)
        positions = torch.arange(position_count, device=ids.device)
        row_stamps = episodes[envs, steps] * EPISODE_STAMP - episode_step[envs, steps] * is_next * position_count
        stamps = (row_stamps * is_valid - 1)[:, None] - positions  # negative where a row is not valid
        values = ids * (position_count + 1)

        pair_counts, new_pairs = self._count_new_features(values + (positions + 1), stamps, observations)
        is_signal = _find_signal_positions(pair_counts.view(step_count, -1, position_count + 1)[..., 1:])
        signal_stamps = stamps.masked_fill(~is_signal.index_select(0, steps), -1)
        value_counts, new_values = self._count_new_features(values, signal_stamps, observations)

        pair_weights = self._compute_pair_weights((hashes != next_hashes) & is_signal)
        rarities = pair_weights.new_zeros(env_count * step_count)
        for counts, new, weights in ((pair_counts, new_pairs, pair_weights), (value_counts, new_values, 1)):
            # A frozen table does not count the running episode.
            table = compute_rarity(counts + (not self.update_state), episode_counts.t())
            rarity = (
                table.view(-1)[new.table_index] * (weights * is_signal)[steps[new.rows], new.columns] * new.is_rewarded
            )
            rarities.scatter_reduce_(0, (envs * step_count + steps)[new.rows], rarity, "amax")
        return rarities.view(env_count, step_count), is_signal

    def _compute_pair_weights(self, is_changed: Tensor) -> Tensor:
        """The weights `[time, position]`, from the cells `[env, time, position]` that each step changes."""
        is_local = is_changed.sum(-1, keepdim=True) <= MAX_LOCAL_CHANGE_COUNT
        increments = torch.stack([is_changed & is_local, is_changed]).sum(1) * self.update_state
        counts = self.change_counts[:, None] + increments.cumsum(1)
        self.change_counts = counts[:, -1]
        return (self.pair_weight * counts[0] / counts[1].clamp(min=1)).clamp_(max=1)

    def _count_new_features(
        self, features: Tensor, stamps: Tensor, observations: _Observations
    ) -> tuple[Tensor, _NewFeatures]:
        """Count the `features` `[row, P]` that are new in their episode. Return the totals `[time, feature]` too."""
        table, totals = self.max_stamps.view(-1), self.feature_episode_counts
        table_index = features.add(observations.envs[:, None], alpha=len(totals))
        maxima = torch.empty_like(stamps)
        sizes = [row_count * stamps.shape[1] for row_count in observations.row_counts]
        steps = zip(*(tensor.view(-1).split(sizes) for tensor in (table_index, stamps, maxima)), strict=True)
        for step_index, step_stamps, step_maxima in steps:
            table.scatter_reduce_(0, step_index, step_stamps, "amax")
            torch.index_select(table, 0, step_index, out=step_maxima)
        is_first = maxima == stamps
        rows, columns = find_candidates(is_first)
        is_new = is_first[rows, columns]
        index = features[rows, columns].add_(observations.steps[rows], alpha=len(totals))
        increments = totals.new_zeros(len(sizes) * len(totals)).scatter_add_(0, index, is_new * int(self.update_state))
        counts = increments.view(len(sizes), -1).cumsum(0).add_(totals)
        self.feature_episode_counts = counts[-1].clone()
        return counts, _NewFeatures(rows, columns, index, is_new * observations.is_next[rows])

    def _assign_ids(self, hashes: Tensor, is_valid: Tensor) -> Tensor:
        """The ids of `hashes` `[row, P]`. New values in the rows where `is_valid` get the next ids, in order."""
        if has_static_shapes() or (not (ids := self._find_ids(hashes)).all() and self.value_hashes[-1] == 0):
            self._extend_values(hashes * is_valid[:, None])
            ids = self._find_ids(hashes)
        feature_count = (self._count_values() + 1) * (hashes.shape[1] + 1)
        for name in ("feature_episode_counts", "max_stamps"):
            if (table := getattr(self, name)).shape[-1] < feature_count:
                setattr(self, name, F.pad(table, (0, feature_count - table.shape[-1])))
        return ids

    def _count_values(self) -> int:
        """An upper bound on the number of ids in use."""
        return MAX_CELL_VALUE_COUNT if has_static_shapes() else max(1, int(self.value_hashes.count_nonzero()))

    def _find_ids(self, hashes: Tensor) -> Tensor:
        sorted_hashes, order = self.value_hashes[: self._count_values()].sort()
        index = torch.searchsorted(sorted_hashes[:-1], hashes.view(-1))
        is_known = sorted_hashes.index_select(0, index).view_as(hashes) == hashes
        return (order + 1).index_select(0, index).view_as(hashes).mul_(is_known)

    def _extend_values(self, hashes: Tensor) -> None:
        """Append the distinct nonzero `hashes` that are unknown, in order, as long as there are unused entries."""
        values = torch.cat([self.value_hashes, hashes.view(-1)])
        sorted_values, order = values.sort(stable=True)
        is_distinct = F.pad(sorted_values.diff() != 0, (1, 0), value=True) & (sorted_values != 0)
        ranks = torch.empty_like(order).scatter_(0, order, is_distinct.long()).cumsum(0)
        index = torch.searchsorted(ranks, torch.arange(1, MAX_CELL_VALUE_COUNT + 1, device=ranks.device))
        self.value_hashes = F.pad(values, (0, 1))[index]


def _find_signal_positions(pair_counts: Tensor) -> Tensor:
    """Whether each position is not noise, `[time, position]`, from episode counts `[time, value, position]`."""
    counts = pair_counts.double()
    effective_value_counts = counts.sum(1).square_() / counts.square().sum(1).clamp_(min=1)  # inverse Simpson index
    limits = effective_value_counts.median(1, keepdim=True).values * MAX_VALUES_OVER_MEDIAN
    return effective_value_counts <= limits.clamp_(min=MAX_VALUES_PER_POSITION)


def _hash_cells(grids: Sequence[Tensor]) -> Tensor:
    return hash_rows([grids[0].flatten(0, 2)]).view(grids[0].shape[:3])
