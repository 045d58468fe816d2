"""Three disjoint seed ranges: training's first levels, evaluation's levels, and training's later levels."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

TRAINING_SEED_LIMIT = 2**30
"""A run's envs start from seeds below this limit. Evaluation uses seeds from this limit to 2 ** 31."""


def derive_level_seed(seed: int, index: int) -> int:
    """Return element `index` of the seed stream of an env that was built with `seed`."""
    return ((seed + 1) << 32) + index


def derive_frozen_evaluation_seed(seed: int) -> int:
    """Return the first of a run's 1,024 seeds for evaluation during training, far above those of `tire evaluate`."""
    return TRAINING_SEED_LIMIT + 2**29 + seed % 2**18 * 2**10


def to_32_bit_seed(seed: int) -> int:
    """Hash a stream seed to a value below `TRAINING_SEED_LIMIT`, for an env that accepts only 32-bit seeds."""
    return seed if seed < 2**31 else int(np.random.SeedSequence(seed).generate_state(1)[0]) % TRAINING_SEED_LIMIT


def seed_everything(seed: int) -> None:
    """Seed every global generator that a custom env may sample from."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def isolate_global_rng(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device` with `seed`, and restore their states on exit."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    cuda_devices = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=cuda_devices):
            torch.default_generator.manual_seed(seed)
            for cuda_device in cuda_devices:
                with torch.cuda.device(cuda_device):
                    torch.cuda.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
