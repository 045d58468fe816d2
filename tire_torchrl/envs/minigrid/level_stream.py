"""The levels of consecutive seeds: from the disk cache, from background processes, or generated on demand.

A level is a function of its seed, so its source, and the timings that select the source, never affect a result.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from tire_torchrl.envs.minigrid.level_cache import LevelCache, get_cache_path
from tire_torchrl.envs.minigrid.level_encoder import EncoderArguments, LevelEncoder, LevelId, build_encoder
from tire_torchrl.envs.minigrid.level_workers import get_worker_pool
from tire_torchrl.progress import track_progress

CHUNK_SECONDS = 0.1
MIN_TIMED_SECONDS = 0.03  # A shorter measurement is dominated by the first calls.
MIN_BACKGROUND_SECONDS = 1.0  # Less work does not justify starting workers, which takes 0.4 s each.
MAX_WORKER_COUNT = 32
CACHE_READ_COUNT = 256


@dataclass
class GenerationTime:
    """The CPU time that this process has spent on the levels of one encoder key."""

    seconds: float = 0.0
    level_count: int = 0

    def get_chunk_size(self) -> int:
        """Return the number of levels that take `CHUNK_SECONDS`. It starts at 1, and at most doubles with a chunk."""
        return max(1, int(self.level_count * CHUNK_SECONDS / max(self.seconds, CHUNK_SECONDS)))

    def justifies_workers(self, remaining_count: int) -> bool:
        if self.seconds < MIN_TIMED_SECONDS:
            return False
        return self.seconds * (1 + remaining_count / self.level_count) >= MIN_BACKGROUND_SECONDS


_generation_times: dict[bytes, GenerationTime] = defaultdict(GenerationTime)


class LevelStream:
    """Element `i` is the level of seed `first_seed + i`, of the task `i % task count`.

    Args:
        encoder: Generates the levels.
        first_seed: The seed of element 0.
        position: The index of the first element to read.
        expected_stop: The elements below this index are likely to be read, so workers generate them all ahead.
        is_finite: Whether no later element is read.
        core_count: The number of workers. With 1, there are none.
    """

    def __init__(
        self,
        encoder: LevelEncoder,
        first_seed: int,
        position: int,
        expected_stop: int,
        is_finite: bool,
        core_count: int,
    ) -> None:
        self._pending: deque[tuple[list[int], Future]] = deque()
        self.encoder = encoder
        self.first_seed = first_seed
        self.position = position
        self.expected_stop = expected_stop
        self.is_finite = is_finite
        self.process_id = os.getpid()
        self._worker_count = min(core_count, MAX_WORKER_COUNT) if core_count > 1 and encoder.key else 0
        self._cache = LevelCache(get_cache_path() if encoder.key else None)
        self._time = _generation_times[encoder.key] if encoder.key else GenerationTime()
        # Each index from `position` to `_cache_stop` is in `_records`, `_pending` or `_missing`. The last two are
        # sorted, and all pending indices are below the missing ones.
        self._cache_stop = position
        self._records: dict[int, bytes] = {}
        self._missing: deque[int] = deque()

    def __del__(self) -> None:
        for _, future in self._pending:
            future.cancel()

    def read_records(self, count: int) -> list[bytes]:
        """Return the next `count` levels, as `LevelEncoder.generate_record` encodes them."""
        stop = self.position + count
        horizon = max(stop, self.expected_stop)
        if not self.is_finite:
            horizon = max(horizon, stop + 2 * self._worker_count * self._time.get_chunk_size())
        self._read_cache(horizon)
        self._submit_chunks(horizon)
        incomplete_indices = [index for index in range(self.position, stop) if index not in self._records]
        for index in track_progress(incomplete_indices, "generating levels"):
            while index not in self._records:
                self._complete_chunk(stop)
                self._submit_chunks(horizon)
        self.position = stop
        return [self._records.pop(index) for index in range(stop - count, stop)]

    def _read_cache(self, horizon: int) -> None:
        if horizon <= self._cache_stop:
            return
        indices = range(self._cache_stop, horizon if self.is_finite else horizon + CACHE_READ_COUNT)
        keys = [self.encoder.get_level_key(level_id) for level_id in self._to_level_ids(indices)]
        cached_records = self._cache.read(keys)
        for index, key in zip(indices, keys, strict=True):
            if key in cached_records:
                self._records[index] = cached_records[key]
            else:
                self._missing.append(index)
        self._cache_stop = indices.stop

    def _submit_chunks(self, horizon: int) -> None:
        if not (self._worker_count and self._missing):
            return
        workers = get_worker_pool(self._worker_count, self.process_id)
        if workers.has_failed or not self._time.justifies_workers(horizon - self._missing[0]):
            return
        chunk_size = min(self._time.get_chunk_size(), max(1, len(self._missing) // self._worker_count))
        while self._missing and self._missing[0] < horizon:
            indices = self._pop_missing(chunk_size)
            arguments = (self.encoder.arguments, self.encoder.key, self._to_level_ids(indices), self._cache)
            self._pending.append((indices, workers.submit(_generate_in_worker, *arguments)))

    def _complete_chunk(self, stop: int) -> None:
        """Add the first incomplete chunk to `_records`. Generate it here, unless a worker has started it."""
        records = None
        if self._pending:
            indices, future = self._pending[0]
            records = None if future.cancel() else future.result()
        else:  # Generating beyond `stop` amortizes the write to the cache.
            is_cached = self._cache.path is not None
            max_count = max(stop - self._missing[0], self._missing[0] if is_cached else 0)
            indices = self._pop_missing(min(self._time.get_chunk_size(), max_count))
            self._pending.append((indices, Future()))  # An exception must not lose the indices.
        if records is None:
            start_seconds = time.thread_time()
            records = _generate_records(self.encoder, self._to_level_ids(indices), self._cache)
            self._time.seconds += time.thread_time() - start_seconds
            self._time.level_count += len(indices)
        self._records.update(zip(indices, records, strict=True))
        self._pending.popleft()

    def _pop_missing(self, count: int) -> list[int]:
        return [self._missing.popleft() for _ in range(min(count, len(self._missing)))]

    def _to_level_ids(self, indices: Sequence[int]) -> list[LevelId]:
        return [(index % len(self.encoder.farama_envs), self.first_seed + index) for index in indices]


def _generate_records(encoder: LevelEncoder, level_ids: list[LevelId], cache: LevelCache) -> list[bytes]:
    records = {encoder.get_level_key(level_id): encoder.generate_record(level_id) for level_id in level_ids}
    cache.write(records)
    return list(records.values())


def _generate_in_worker(
    arguments: EncoderArguments, key: bytes, level_ids: list[LevelId], cache: LevelCache
) -> list[bytes] | None:
    """Return None if the code on disk is no longer that of the parent process."""
    encoder = build_encoder(arguments)
    return _generate_records(encoder, level_ids, cache) if encoder.key == key else None
