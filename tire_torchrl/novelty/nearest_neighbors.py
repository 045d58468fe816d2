"""Distances from a state's features to the nearest stored features."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tire_torchrl.errors import check_positive
from tire_torchrl.novelty.episodic_memory import CHUNK_LENGTH, DEFAULT_EPISODE_CAPACITY, GrowingMemory
from tire_torchrl.transforms.rollout import Rollout, apply_in_chunks
from tire_torchrl.transforms.state import Stateful

Distance = Callable[[Tensor, Tensor], Tensor]
"""Maps stored features `[env, m, size]` and queries `[env, n, size]` to `[env, n, m]`."""

CPU_PAIR_COUNT = 2**18  # distances computed at once, so that they stay in the CPU cache: 30% faster than one chunk
MAX_ROUNDING_ERROR = 2.0**-46  # of a squared distance, relative to the squared norms


def compute_squared_distances(stored: Tensor, queries: Tensor) -> Tensor:
    """A `Distance`. The matrix product is in float64, and a state is at distance exactly 0 from itself."""
    stored, queries = stored.double(), queries.double()
    norms = torch.linalg.vector_norm(stored, dim=-1).square()[:, None] + queries.square().sum(-1, keepdim=True)
    return norms.baddbmm_(queries, stored.mT, beta=1 - MAX_ROUNDING_ERROR, alpha=-2).relu_()


class EpisodicNeighbors(GrowingMemory):
    """The features of the newest `capacity` states of each env's episode, in float32."""

    def __init__(self, capacity: int = DEFAULT_EPISODE_CAPACITY) -> None:
        super().__init__(capacity, torch.float32, 0)

    def forward(
        self, features: Tensor, next_features: Tensor, rollout: Rollout, distance: Distance, k: int = 1
    ) -> Tensor:
        """Return the `k` smallest distances `[env, time, k]` from `next_features` to the episode's `features` so far.

        They are padded with infinity where the episode has fewer than `k` states.
        """
        self.initialize_feature_size(features.shape[-1])
        process = partial(self._process_chunk, distance=distance, k=k)
        return apply_in_chunks(process, min(CHUNK_LENGTH, self.capacity), features, next_features, rollout.episode_step)

    def _process_chunk(
        self, features: Tensor, next_features: Tensor, episode_step: Tensor, distance: Distance, k: int
    ) -> Tensor:
        env_count, step_count = episode_step.shape
        used_count = self.reserve_slots(step_count)
        steps = torch.arange(step_count, device=features.device)
        # An entry's age is in steps before the chunk's first. Slot j holds the states j, j + capacity, ...
        ages = (episode_step[:, :1] - 2 - torch.arange(used_count, device=features.device)) % self.capacity + 1
        ages = torch.cat([ages, -steps.expand(env_count, step_count)], 1)
        age_limits = episode_step.clamp(max=self.capacity) - steps
        # In a short chunk, the stored features take more space than the distances.
        chunk_size = _get_chunk_size(features, (used_count + step_count) * max(step_count, features.shape[-1] // 2))
        nearest = []
        for envs in (slice(first, first + chunk_size) for first in range(0, env_count, chunk_size)):
            distances = distance(torch.cat([self.slots[envs, :used_count], features[envs]], 1), next_features[envs])
            is_masked = (ages[envs, None] >= age_limits[envs, :, None]) | (ages[envs, None] < -steps[:, None])
            nearest.append(_find_k_smallest(distances.masked_fill_(is_masked, math.inf), k))
        slots, is_stored = self.assign_step_slots(episode_step)
        env_indices = torch.arange(env_count, device=features.device)[:, None]
        self.slots[env_indices, slots] = features.float() * is_stored[..., None]
        self.set_count(episode_step[:, -1])
        return torch.cat(nearest)


class RecentNeighbors(Stateful):
    """The features of the newest `capacity` states of all envs, rounded up to a multiple of the env count."""

    states: Tensor

    def __init__(self, capacity: int) -> None:
        super().__init__()
        check_positive(memory=capacity)
        self.capacity = int(capacity)
        self.add_state("states", torch.zeros(0, 0))

    def forward(self, next_features: Tensor, k: int) -> Tensor:
        """Return the `k` smallest squared distances `[env, time, k]` to other states, including those of that step.

        While frozen, the only other states are those already stored.
        """
        env_count, step_count, size = next_features.shape
        if not self.update_state:
            return self._search_stored(next_features.flatten(0, 1), k).unflatten(0, (env_count, step_count))
        window_size = math.ceil(self.capacity / env_count) * env_count
        first_end = len(self.states) + env_count
        states = torch.cat([self.states.view(-1, size), next_features.transpose(0, 1).flatten(0, 1)])
        self.states = states[-window_size:].clone()
        states = states.double()[None]
        nearest = []
        for end in range(first_end, states.shape[1] + 1, env_count):
            stored = states[:, max(0, end - window_size) : end]
            for queries in states[:, end - env_count : end].split(_get_chunk_size(next_features, stored.shape[1]), 1):
                # The nearest neighbor is the query itself.
                nearest.append(_find_k_smallest(compute_squared_distances(stored, queries), k + 1)[0, :, 1:])
        return torch.cat(nearest).view(step_count, env_count, k).transpose(0, 1)

    def _search_stored(self, features: Tensor, k: int) -> Tensor:
        if not len(self.states):
            return features.new_full((len(features), k), math.inf, dtype=torch.float64)
        stored = self.states.double()[None]
        chunks = features.double()[None].split(max(1, CPU_PAIR_COUNT // len(self.states)), 1)
        return torch.cat([_find_k_smallest(compute_squared_distances(stored, chunk), k)[0] for chunk in chunks])


def _get_chunk_size(features: Tensor, pairs_per_env: int) -> int:
    return max(1, CPU_PAIR_COUNT // pairs_per_env) if features.is_cpu else len(features)


def _find_k_smallest(distances: Tensor, k: int) -> Tensor:
    if k == 1:
        return distances.amin(-1, keepdim=True)
    smallest = distances.topk(min(k, distances.shape[-1]), largest=False).values
    return torch.nn.functional.pad(smallest, (0, k - smallest.shape[-1]), value=math.inf)
