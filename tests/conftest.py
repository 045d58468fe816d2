import gc
import itertools
import multiprocessing
import os

# Before torch and wandb load, and inherited by every process that a test starts.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")  # The default check breaks CUDA in forked processes.
# W&B's system probes may query a cloud metadata address.
os.environ.update(WANDB_X_DISABLE_MACHINE_INFO="true", WANDB_X_DISABLE_STATS="true")
os.environ.update(TIRE_CACHE_DIR="")  # The level cache is off, except in its tests.

import pytest
from hypothesis import settings

os.fsync = lambda descriptor: None  # No test cuts the power, and a small run would wait for the disk five times.
gc.set_threshold(20_000)  # Each full collection traverses all of torch's objects.
os.register_at_fork(after_in_child=gc.freeze)  # A forked child crashes if it garbage-collects an emulator.
# Workers then start without importing torch again. A `tire` subprocess keeps the default, spawn.
multiprocessing.set_start_method("forkserver", force=True)
multiprocessing.set_forkserver_preload(["tire_torchrl.recipes.ppo", "minigrid", "pytest"])
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    import torch
    from gymnasium.utils import seeding

    torch.manual_seed(0)
    # TorchRL's Gym envs take their seeds from the operating system unless they are given one.
    seeds, generator = itertools.count(), seeding.np_random
    monkeypatch.setattr(seeding, "np_random", lambda seed=None: generator(next(seeds) if seed is None else seed))
    monkeypatch.setattr("tire_torchrl.training.reward_pipeline.IMAGE_CALIBRATION_STEPS", 60)
    monkeypatch.setattr("tire_torchrl.training.reward_pipeline.VECTOR_CALIBRATION_STEPS", 100)
    monkeypatch.setattr("tire_torchrl.training.reward_pipeline.CALIBRATION_ENV_COUNT", 1)
    monkeypatch.setattr("tire_torchrl.training.run.plot_gates", lambda *_: None)  # test_atari.py tests the plot
    monkeypatch.chdir(tmp_path)
