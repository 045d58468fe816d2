"""The fraction of a random policy's steps that are first visits, by which calibration chooses a state key."""

import torch
from torch import Tensor

from tire_torchrl.novelty.hashing import hash_rows

MIN_NOVEL_FRACTION = 0.02
MAX_NOVEL_FRACTION = 0.6  # if nearly every step is a first visit, the bonus rewards survival


def compute_novel_fraction(codes: Tensor, episode_ids: Tensor) -> float:
    """Return the fraction of `[env, time]` steps whose `codes` are new in their episode."""
    states = hash_rows([episode_ids.reshape(-1, 1), codes.reshape(episode_ids.numel(), -1)])
    return len(torch.unique(states)) / len(states)
