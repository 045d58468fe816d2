import copy
import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from minigrid.core.world_object import Lava, Wall
from minigrid.envs import LavaGapEnv

from tire_torchrl import make_env
from tire_torchrl.envs.minigrid import level_cache, level_encoder, level_stream, level_workers
from tire_torchrl.envs.minigrid.level_cache import LevelCache, get_cache_path
from tire_torchrl.envs.minigrid.level_encoder import LevelEncoder

TASKS = "MiniGrid-LavaGapS7-v0,MiniGrid-DoorKey-5x5-v0"


def collect_levels(env=None, reset_count=12):
    env = env or make_env(TASKS, 4, seed=3, levels=16, level_refresh=0)
    states = []
    for _ in range(reset_count):
        env.reset()
        states.append([tensor.numpy().tobytes() for tensor in (env.grids, env.agents, env.views)])
    return states


@pytest.fixture
def expected_levels():
    return collect_levels()


@pytest.fixture
def cache_path(expected_levels, monkeypatch):
    monkeypatch.setenv("TIRE_CACHE_DIR", "cache")
    return get_cache_path()


@pytest.fixture
def generated_ids(monkeypatch):
    """The ids of the levels that this process generates."""
    level_ids = []
    generate_record = LevelEncoder.generate_record

    def record_and_generate(encoder, level_id):
        level_ids.append(level_id)
        return generate_record(encoder, level_id)

    monkeypatch.setattr(LevelEncoder, "generate_record", record_and_generate)
    return level_ids


@pytest.fixture
def worker_pool(expected_levels, monkeypatch):
    """One worker, which every stream uses from its first level."""
    pool = level_workers.WorkerPool(1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(level_stream, "get_worker_pool", lambda *_: pool)
    monkeypatch.setattr(level_stream, "CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(level_stream.GenerationTime, "justifies_workers", lambda *_: True)
    return pool


def test_levels_from_warm_cache_are_equal_and_not_generated(expected_levels, cache_path, generated_ids):
    assert collect_levels() == expected_levels
    assert generated_ids
    generated_ids.clear()
    assert collect_levels() == expected_levels
    assert not generated_ids


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM levels WHERE rowid % 3 = 0",
        "UPDATE levels SET value = substr(value, 1, length(value) - 1) || x'00' WHERE rowid % 2",
        "UPDATE levels SET value = (SELECT value FROM levels WHERE rowid = 1)",
        "UPDATE levels SET value = NULL",
    ],
)
def test_levels_with_damaged_cache_rows_are_equal(statement, expected_levels, cache_path):
    collect_levels()
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.execute(statement)
    assert collect_levels() == expected_levels


@pytest.mark.parametrize("intact_bytes", [0, 100, 8192])
def test_corrupt_cache_file_is_rebuilt(intact_bytes, expected_levels, cache_path, generated_ids):
    collect_levels()
    cache_path.write_bytes(cache_path.read_bytes()[:intact_bytes] + b"corrupt" * 999)
    assert collect_levels() == collect_levels() == expected_levels
    generated_ids.clear()
    collect_levels()
    assert not generated_ids


def test_levels_with_unwritable_or_locked_cache_are_equal(expected_levels, cache_path, monkeypatch):
    cache_path.parent.touch()  # A file blocks the directory even for root.
    assert collect_levels() == expected_levels
    cache_path.parent.unlink()
    LevelCache(cache_path).write({b"key": b"record"})
    monkeypatch.setattr(level_cache, "LOCK_TIMEOUT_SECONDS", 0)
    with closing(sqlite3.connect(cache_path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert collect_levels() == expected_levels
    assert LevelCache(cache_path).read([b"key"]) == {b"key": b"record"}


def test_cache_over_max_bytes_deletes_oldest_records():
    cache = LevelCache(Path("levels").absolute(), max_bytes=50_000)
    records = {b"%03d" % index: os.urandom(1000) for index in range(200)}
    for key, record in records.items():
        cache.write({key: record})
    stored_keys = list(cache.read(list(records)))
    assert len(stored_keys) >= 10
    assert stored_keys == list(records)[-len(stored_keys) :]
    assert cache.path.stat().st_size < 60_000


def test_cache_with_concurrent_writers_stores_every_record(monkeypatch):
    monkeypatch.setattr(level_cache, "LOCK_TIMEOUT_SECONDS", 60)
    cache = LevelCache(Path("levels").absolute())
    records = {b"%03d" % index: os.urandom(100) for index in range(40)}
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(cache.write, [{key: record} for key, record in records.items()]))
    assert cache.read(list(records)) == records


def test_cache_path_follows_environment_variables(monkeypatch):
    assert get_cache_path() is None
    monkeypatch.delenv("TIRE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert get_cache_path() == Path("/caches/tire-torchrl/levels.sqlite")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_path() == Path.home() / ".cache/tire-torchrl/levels.sqlite"


def get_encoder_key(task="MiniGrid-LavaGapS7-v0", **options):
    return make_env(task, 2, **options).pool.level_generator.key


def test_encoder_key_depends_on_tasks_options_and_code(monkeypatch):
    assert get_encoder_key() == get_encoder_key(seed=1)
    keys = [get_encoder_key(), get_encoder_key(TASKS), get_encoder_key(panorama=True)]
    keys += [get_encoder_key(env_kwargs=kwargs) for kwargs in ({"max_steps": 9}, {"obstacle_type": Wall})]
    monkeypatch.setattr(level_encoder, "_hash_code", level_encoder._hash_code.__wrapped__)
    monkeypatch.setattr("minigrid.__version__", "0")
    keys.append(get_encoder_key())
    monkeypatch.setattr(level_encoder, "MINIGRID_DIRECTORY", Path())
    for source in ("size = 1", "size = 2"):
        Path("edited.py").write_text(source)
        keys.append(get_encoder_key())
    assert all(keys)
    assert len(set(keys)) == len(keys)


def test_levels_that_depend_on_user_code_are_not_cached(cache_path, monkeypatch):
    make_env("MiniGrid-LavaGapS7-v0", env_kwargs={"obstacle_type": lambda: Lava()}).reset()
    generate_grid = LavaGapEnv._gen_grid
    monkeypatch.setattr(LavaGapEnv, "_gen_grid", lambda *arguments: generate_grid(*arguments))
    make_env("MiniGrid-LavaGapS7-v0").reset()
    assert not cache_path.exists()


def test_levels_from_worker_are_equal_and_cached(expected_levels, cache_path, worker_pool, generated_ids):
    env = make_env(TASKS, 4, seed=3, levels=64, level_refresh=0)
    levels = collect_levels(env, 2)
    assert worker_pool.submit(eval, "'torch' in __import__('sys').modules").result(timeout=60) is False
    generated_ids.clear()
    assert levels + collect_levels(copy.deepcopy(env), 10) == expected_levels
    assert levels + collect_levels(env, 10) == expected_levels
    assert not generated_ids


def test_levels_with_crashing_worker_are_equal(expected_levels, worker_pool, monkeypatch):
    program = "import pickle, sys; pickle.dump(None, sys.stdout.buffer); sys.stdout.flush(); sys.stdin.buffer.read(1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    monkeypatch.setattr(
        level_workers, "_start_worker", lambda: subprocess.Popen([sys.executable, "-c", program], **pipes)
    )
    env = make_env(TASKS, 4, seed=3, levels=64, level_refresh=0)
    levels = collect_levels(env, 2)
    deadline = time.monotonic() + 60
    while not worker_pool.has_failed:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert levels + collect_levels(env, 10) == expected_levels


def test_sample_levels_beyond_pool_size_writes_each_slot_once_in_place():
    pool, reference = (make_env(TASKS, 2, levels=4, level_refresh=refresh).pool for refresh in (10, 0))
    addresses = [buffer.data_ptr() for buffer in pool.buffers()]
    pool.step_count = 65
    for expected_count in (4, 8, 10):
        pool.sample_levels(16)
        assert pool.generated_count == expected_count
    for _ in range(4 + 6):
        reference.sample_levels(1)
    assert all(map(torch.equal, pool.buffers(), reference.buffers()))
    assert [buffer.data_ptr() for buffer in pool.buffers()] == addresses
