"""Plot the image cells and the first visits of a gate on images."""

from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase

from tire_torchrl.errors import InputError, check_positive
from tire_torchrl.novelty.calibration import collect_random_rollouts
from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.novelty.image_cells import ImageCells, quantize_grayscale
from tire_torchrl.novelty.state_hash import StateHasher
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.transforms.batch_layout import get_tensor


def find_image_cells(reward: IntrinsicReward) -> ImageCells | None:
    """Return the `ImageCells` that `reward` hashes images with, or None."""
    hasher = _find_cell_hasher(reward)
    return None if hasher is None else hasher.cells[0]


def _find_cell_hasher(reward: IntrinsicReward) -> StateHasher | None:
    return next((each for each in reward.modules() if isinstance(each, StateHasher) and each.kind == "auto"), None)


def draw_gate(reward: IntrinsicReward, env: EnvBase, path: str | Path, steps: int = 300, seed: int = 0) -> None:
    """Plot a random rollout as a bonus's gate processes it: frames, their foreground, their cells, and first visits.

    Args:
        reward: A bonus whose first observation is an image, with `key="auto"`. Its state is left unchanged.
        env: The env to roll out. It is reseeded and reset.
        path: The image file to write.
        steps: Number of steps.
        seed: Seed of the env and the actions.

    Examples:
        >>> env = make_env("ALE/Breakout-v5")
        >>> reward = TIRE(["pixels"])
        >>> reward.calibrate(env, steps=60)
        >>> draw_gate(reward, env, "gate.png", steps=20)
    """
    from matplotlib.figure import Figure  # The import takes half a second.

    check_positive(steps=steps)
    first_env = (0,) * len(env.batch_size)
    batch = TensorDict.cat([chunk[first_env].clone() for chunk in collect_random_rollouts(env, steps, seed)])
    images = get_tensor(batch, ("next", reward.in_keys[0]))
    hasher = _find_cell_hasher(reward)
    frame_steps = torch.linspace(0, steps - 1, min(steps, 6)).long()
    with reward.frozen():
        reward.end_episodes()
        reward(batch.refine_names("time"))  # infers the format, if `reward` is not calibrated
        if hasher is None or not hasher.get_format(0, images).is_image:
            raise InputError(f"{reward!r} has no image cells to plot; it needs an image observation and key='auto'")
        cells = hasher.cells[0]
        frames = hasher.extract_frames(images[None])[0]
        cell_values = cells(frames)
    first_visits = _find_first_visits(cell_values, batch["next", "done"].reshape(steps, -1)[:, 0])
    gray_levels = quantize_grayscale(frames[frame_steps])
    foreground = cells.extract_foreground(gray_levels).abs() if cells.has_foreground else gray_levels
    figure = Figure(figsize=(10, 6), dpi=100, layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(4, 1), squeeze=False)[:, 0]
    rows = {
        "frame": (gray_levels, "gray"),
        "foreground": (foreground, "magma"),
        "cells": (cell_values[frame_steps], "viridis"),
    }
    for row_axes, (name, (row_images, colormap)) in zip(
        top.subplots(3, len(frame_steps), squeeze=False), rows.items(), strict=True
    ):
        for axes, image, step in zip(row_axes, row_images.cpu().numpy(), frame_steps.tolist(), strict=True):
            axes.imshow(image, colormap, vmin=int(row_images.min()), vmax=int(row_images.max()), extent=(0, 1, 0, 1))
            axes.set(xticks=[], yticks=[], title=f"step {step + 1}" if name == "frame" else "")
        row_axes[0].set_ylabel(name)
    axes = bottom.subplots()
    axes.vlines([index + 1 for index in first_visits], 0, 1)
    label = f"step of a random policy; {len(first_visits) / steps:.0%} are first visits"
    axes.set(xlabel=label, xlim=(0, steps + 1), ylabel="first visit", yticks=[])
    figure.savefig(path)


def _find_first_visits(cell_values: Tensor, done: Tensor) -> list[int]:
    """Return the indices of the steps whose `cell_values` `[time, ...]` are new in their episode."""
    episode_ids = done.cumsum(0) - done.long()
    hashes = hash_rows([episode_ids[:, None], cell_values])
    return np.unique(hashes.cpu().numpy(), return_index=True)[1].tolist()
