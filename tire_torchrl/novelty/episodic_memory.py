"""Episodic memories: the states that each env has visited in its current episode."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tire_torchrl.errors import check_positive
from tire_torchrl.novelty.hashing import GOLDEN_RATIO_64
from tire_torchrl.static_shapes import has_static_shapes
from tire_torchrl.transforms.rollout import apply_in_chunks, compute_episode_cumsum, gather_at_episode_start
from tire_torchrl.transforms.state import Stateful

DEFAULT_EPISODE_CAPACITY = 32_768  # states per episode; Atari's longest episode has 27,000
MAX_COMPARISON_BYTES = 2**24  # bounds the temporary of one comparison
MIN_STATIC_ENTRY_COUNT = 128  # a graph is captured again whenever the slots grow
CHUNK_LENGTH = 64  # steps compared with each other at once


@dataclass
class _CountBound:
    """A host-side upper bound on a memory's counts, so that the device is read once per `CHUNK_LENGTH` entries."""

    count: Tensor | None = None  # if the buffer is another tensor, it has been loaded or re-indexed
    max_count: int = 0
    added_count: int = 0


class GrowingMemory(Stateful):
    """Per-env slots that grow with the longest episode, up to `capacity`."""

    slots: Tensor
    count: Tensor

    def __init__(self, capacity: int, dtype: torch.dtype, *entry_shape: int) -> None:
        super().__init__()
        check_positive(memory=capacity)
        self.capacity = int(capacity)
        self.add_env_state("slots", 0, *entry_shape, dtype=dtype)
        self.add_env_state("count")
        self._bound = _CountBound()

    @property
    def chunk_length(self) -> int:
        """The number of steps whose hashes can be compared with all slots at once."""
        env_count, slot_count = self.slots.shape[:2]
        return max(1, min(CHUNK_LENGTH, MAX_COMPARISON_BYTES // (env_count * (slot_count + CHUNK_LENGTH))))

    def reserve_slots(self, entry_count: int) -> int:
        """Allocate `entry_count` more slots for every env, and return an upper bound on the slots in use before."""
        bound = self._bound
        if has_static_shapes():
            bound.added_count = CHUNK_LENGTH  # invalidates the bound
            return self.slots.shape[1] - 1
        if bound.count is not self.count or bound.added_count >= CHUNK_LENGTH:
            bound.max_count = int(self.count.max())
            bound.added_count = 0
        used_count = bound.max_count + bound.added_count
        bound.added_count += entry_count
        self._grow(used_count + entry_count)
        return min(used_count, self.capacity)

    def prepare_static_batch(self, step_count: int) -> None:
        """Allocate the slots for a rollout with static shapes. A step stores at most two entries."""
        used_count = int(self.count.max()) if len(self.count) else 0
        self._grow(max(used_count + 2 * step_count, MIN_STATIC_ENTRY_COUNT))

    def _grow(self, entry_count: int) -> None:
        required_count = min(entry_count, self.capacity)
        if required_count >= self.slots.shape[1]:  # the last slot is a spare that absorbs masked writes
            padding = min(2 * required_count, self.capacity) + 1 - self.slots.shape[1]
            self.slots = F.pad(self.slots, (0, 0) * (self.slots.ndim - 2) + (0, padding))

    def initialize_feature_size(self, size: int) -> None:
        """Set the size of vector entries, on the first call."""
        if self.slots.shape[2] == 0:
            self.slots = self.slots.new_zeros(*self.slots.shape[:2], size)

    def assign_step_slots(self, episode_step: Tensor) -> tuple[Tensor, Tensor]:
        """Return each step's slot `[env, time]`, and whether it is stored. Finished episodes get the spare slot."""
        steps = torch.arange(episode_step.shape[1], device=episode_step.device)
        in_last_episode = episode_step[:, -1:] - episode_step == steps[-1] - steps
        slots = torch.where(in_last_episode, (episode_step - 1) % self.capacity, self.slots.shape[1] - 1)
        return slots, in_last_episode

    def set_count(self, count: Tensor) -> None:
        self.count = self._bound.count = count


class VisitedHashes(GrowingMemory):
    """The set of state hashes that each env's episode has visited, at 8 bytes per hash.

    Above `capacity` states, the oldest is evicted. The start state is stored separately and is never evicted.
    """

    start_hash: Tensor
    episode_index: Tensor

    def __init__(self, capacity: int = DEFAULT_EPISODE_CAPACITY) -> None:
        super().__init__(capacity, torch.int64)
        self.add_env_state("start_hash")
        self.add_env_state("episode_index")

    def forward(self, hashes: Tensor, next_hashes: Tensor, start: Tensor) -> Tensor:
        """Return whether each of `next_hashes` is a first visit. `hashes` is read where `start`. All `[env, time]`."""
        start_hashes = gather_at_episode_start(hashes, start, self.start_hash)
        episodes = self.episode_index[:, None] + start.cumsum(1)
        self.start_hash = start_hashes[:, -1]
        self.episode_index = episodes[:, -1]
        # Salted by the episode, so that entries from earlier episodes never match and need no clearing.
        salted = episodes.mul(GOLDEN_RATIO_64).add_(next_hashes)
        differs_from_start = next_hashes != start_hashes
        return apply_in_chunks(self._process_chunk, self.chunk_length, salted, differs_from_start, start, episodes)

    def _process_chunk(self, hashes: Tensor, differs_from_start: Tensor, start: Tensor, episodes: Tensor) -> Tensor:
        step_count = hashes.shape[1]
        used_count = max(1, self.reserve_slots(step_count))
        if step_count > 1 and used_count + step_count > self.capacity:  # an eviction can affect the very next step
            return apply_in_chunks(self._process_chunk, 1, hashes, differs_from_start, start, episodes)
        stored_hashes = self.slots
        is_new = differs_from_start & ~_reduce_any(hashes.unsqueeze(2) == stored_hashes[:, None, :used_count])
        is_stored = is_new
        if step_count > 1:
            is_new &= ~_reduce_any((hashes[:, :, None] == hashes[:, None, :]).tril_(-1))
            is_stored = is_new & (episodes == episodes[:, -1:])
        counts = compute_episode_cumsum(is_new.long(), start, self.count)
        slots = torch.where(is_stored, (counts - 1) % self.capacity, stored_hashes.shape[1] - 1)
        stored_hashes.scatter_(1, slots, hashes * is_stored)
        self.set_count(counts[:, -1])
        return is_new


class EpisodicHashCounts(GrowingMemory):
    """The visit counts of state hashes in the last `capacity` steps of each env's episode, at 8 bytes per step."""

    episode_index: Tensor

    def __init__(self, capacity: int = DEFAULT_EPISODE_CAPACITY) -> None:
        super().__init__(capacity, torch.int64)
        self.add_env_state("episode_index")

    def forward(self, hashes: Tensor, next_hashes: Tensor, start: Tensor, episode_step: Tensor) -> Tensor:
        """Return the count of each of `next_hashes`, including the current visit. All are `[env, time]`."""
        episodes = self.episode_index[:, None] + start.cumsum(1)
        self.episode_index = episodes[:, -1]
        salts = episodes * GOLDEN_RATIO_64
        return apply_in_chunks(
            self._process_chunk, self.chunk_length, hashes + salts, next_hashes + salts, episode_step
        )

    def _process_chunk(self, hashes: Tensor, next_hashes: Tensor, episode_step: Tensor) -> Tensor:
        used_count = self.reserve_slots(hashes.shape[1])
        stored_counts = (next_hashes[:, :, None] == self.slots[:, None, :used_count]).sum(-1, dtype=torch.int32)
        counts = 1 + stored_counts + (next_hashes[:, :, None] == hashes[:, None, :]).tril_().sum(-1)
        slots, is_stored = self.assign_step_slots(episode_step)
        self.slots.scatter_(1, slots, hashes * is_stored)
        self.set_count(episode_step[:, -1])
        return counts


class VisitedEmbeddings(GrowingMemory):
    """The newest `capacity` embeddings of each env's episode that were farther than `delta` from all stored ones."""

    def __init__(self, delta: float = 0.5, capacity: int = 4096) -> None:
        super().__init__(capacity, torch.float32, 0)
        check_positive(delta=delta)
        self.delta = delta

    def forward(self, features: Tensor, next_features: Tensor, start: Tensor) -> Tensor:
        """As `VisitedHashes`, for features `[env, time, size]`. Sequential, as a step reads what the last one wrote."""
        self.initialize_feature_size(next_features.shape[2])
        steps = zip(features.float().unbind(1), next_features.float().unbind(1), start.unbind(1), strict=True)
        return torch.stack([self._process_step(*step) for step in steps], 1)

    def _process_step(self, features: Tensor, next_features: Tensor, start: Tensor) -> Tensor:
        used_count = max(1, self.reserve_slots(2))
        self.slots[:, 0] = torch.where(start[:, None], features, self.slots[:, 0])
        count = torch.where(start, 1, self.count)
        stored = self.slots[:, :used_count]
        distances = torch.cdist(next_features[:, None], stored, compute_mode="donot_use_mm_for_euclid_dist")
        is_valid = torch.arange(used_count, device=count.device) < count[:, None]
        is_new = ~_reduce_any((distances[:, 0] <= self.delta) & is_valid)
        slots = torch.where(is_new, count % self.capacity, self.slots.shape[1] - 1)
        self.slots[torch.arange(len(slots), device=slots.device), slots] = next_features * is_new[:, None]
        self.set_count(count + is_new)
        return is_new


def _reduce_any(matches: Tensor) -> Tensor:
    return matches.view(torch.uint8).amax(-1).view(torch.bool)  # several times faster than `any(-1)` on a CPU
