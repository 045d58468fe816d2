"""Coarse cells of an image, computed from the pixels that depend on the agent's actions, or from its overall color."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tire_torchrl.errors import InputError
from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.novelty.novel_fraction import MIN_NOVEL_FRACTION, compute_novel_fraction
from tire_torchrl.transforms.state import Stateful

FIXED_GRID_SHAPE = (8, 11)  # as in Go-Explore
LEVEL_COUNTS = (8, 16, 32, 64)  # the first is Go-Explore's, and the others replace it only where it collapses
COLLAPSED_STATE_FRACTION = 0.01
GRID_SHAPE = (7, 7)
GRAY_LEVEL_COUNT = 32
LEVEL_WIDTHS = [2 ** (power / 2) for power in range(-6, 9)]  # candidate quantization steps, in gray levels
TARGET_NOVEL_FRACTION = 0.15  # of the steps of a random policy
SCENE_CHANGE_FRACTION = 0.25  # a step that changes this fraction of the pixels is a room change, not motion
MOVING_CAMERA_FRACTION = 0.5  # the camera moves if this fraction of a random policy's steps are scene changes
SUMMARY_WIDTHS = [2 ** (power / 4) for power in range(-4, 25)]  # candidate quantization steps, from 0.5 to 64 of 255
SUMMARY_NOVEL_FRACTION = 0.04  # with finer steps, an agent finds new summaries without leaving its room
EDGE_WEIGHT = 4  # gives the edge strength about the range of a color
HUD_ROW_FRACTION = 0.2  # scores and timers are searched in this fraction of the rows, at the top and at the bottom
FRAME_CHUNK_SIZE = 256  # bounds the temporaries, so that they stay in the CPU cache
SUMMARY_CHUNK_SIZE = 32  # the same for an integer sum, which converts its input to int64


class ImageCells(Stateful):
    """Map integer frames `[n, channels, H, W]` to small grids: 11 x 8 cells of brightness, until they are fitted.

    `fit` selects cells of the foreground, for a fixed camera. `fit_summary` selects one row for the complete frame.
    """

    contrast: Tensor
    level_width: Tensor
    level_count: Tensor
    summary_width: Tensor
    brightness_samples: Tensor

    def __init__(self) -> None:
        super().__init__()
        # For each pixel and gray level, the difference from the background; 0 if it is ignored.
        self.add_state("contrast", torch.zeros(0, 0, GRAY_LEVEL_COUNT, dtype=torch.int8))
        self.add_state("level_width", torch.tensor(1.0))
        self.add_state("level_count", torch.tensor(LEVEL_COUNTS[0]))
        self.add_state("summary_width", torch.zeros(0))  # one value after `fit_summary`
        self.add_state("brightness_samples", torch.zeros(0, *FIXED_GRID_SHAPE))

    @property
    def is_calibrated(self) -> bool:
        return self.has_foreground or self.summary_width.numel() > 0

    @property
    def has_foreground(self) -> bool:
        return self.contrast.numel() > 0

    def forward(self, frames: Tensor) -> Tensor:
        if self.summary_width.numel():
            return _quantize_means(summarize_frames(frames), self.summary_width)[:, None]
        if not self.has_foreground:
            return _quantize_brightness(_pool_brightness(frames), self.level_count)
        return _quantize_means(self._pool_foreground(quantize_grayscale(frames)), self.level_width)

    def observe(self, frames: Tensor) -> None:
        """Store the cell brightness of `frames` `[env, time, channels, H, W]` for `refit_level_count`."""
        brightness = _pool_brightness(frames.transpose(0, 1).flatten(0, 1))
        self.brightness_samples = torch.cat([self.brightness_samples, brightness])

    def refit_level_count(self, is_final: bool) -> None:
        """Use more gray levels if the default maps almost all observed frames to one state, as with a small sprite."""
        samples = self.brightness_samples
        if not len(samples):
            return
        state_counts = [len(hash_rows([_quantize_brightness(samples, count)]).unique()) for count in LEVEL_COUNTS]
        is_collapsed = state_counts[0] <= max(1, COLLAPSED_STATE_FRACTION * len(samples))
        index = next(i for i, count in enumerate(state_counts) if 2 * count > max(state_counts)) if is_collapsed else 0
        self.level_count = self.level_count.new_tensor(LEVEL_COUNTS[index])
        self.brightness_samples = samples[:0].clone() if is_final else samples

    def extract_foreground(self, gray_frames: Tensor) -> Tensor:
        """Return the contrast of `gray_frames` `[n, H, W]`, which is 0 for the background and for ignored pixels."""
        frame_shape = gray_frames.shape[1:]
        if frame_shape != self.contrast.shape[:2]:
            raise InputError(
                f"the images have {list(frame_shape)} pixels, but the gate was calibrated on "
                f"{list(self.contrast.shape[:2])}; calibrate it on the env that it is used with"
            )
        pixel_indices = torch.arange(frame_shape.numel(), dtype=torch.int32, device=gray_frames.device)
        indices = pixel_indices.view(frame_shape) * GRAY_LEVEL_COUNT + gray_frames
        return self.contrast.view(-1).index_select(0, indices.view(-1)).view(gray_frames.shape)

    def fit(self, random_frames: Tensor, episode_ids: Tensor, noop_frames: Tensor, is_idle: Tensor) -> None:
        """Choose the ignored pixels and the quantization step.

        Args:
            random_frames: The gray levels of a random rollout, `[env, time, H, W]`.
            episode_ids: The episode id of each of its steps, `[env, time]`. Further envs are ignored.
            noop_frames: The gray levels of a rollout with long runs of no-ops.
            is_idle: `[time]`, the steps of `noop_frames` at which earlier actions no longer have an effect.
        """
        episode_ids = episode_ids[: len(random_frames)]
        background = random_frames.flatten(0, 1)[:: 1 + episode_ids.numel() // 500].median(0).values.to(torch.int8)
        unmasked = torch.arange(GRAY_LEVEL_COUNT, device=background.device, dtype=torch.int8) - background[..., None]
        unmasked[_find_hud_rows(random_frames)] = 0
        # If the zero action is not a no-op (a turn, for example), the mask covers nearly everything and is skipped.
        for contrast in (unmasked.masked_fill(_find_action_independent_pixels(noop_frames, is_idle), 0), unmasked):
            self.contrast = contrast
            means = torch.stack([self._pool_foreground(frames) for frames in random_frames])
            fractions = [compute_novel_fraction(_quantize_means(means, width), episode_ids) for width in LEVEL_WIDTHS]
            if max(fractions) >= MIN_NOVEL_FRACTION:
                break
        self.level_width = self.level_width.new_tensor(_select_width(LEVEL_WIDTHS, fractions, TARGET_NOVEL_FRACTION))

    def fit_summary(self, summaries: Tensor, episode_ids: Tensor) -> None:
        """Choose the quantization step for `summarize_frames` of a random rollout, `[env, time, size]`."""
        fractions = [compute_novel_fraction(_quantize_means(summaries, width), episode_ids) for width in SUMMARY_WIDTHS]
        width = _select_width(SUMMARY_WIDTHS, fractions, SUMMARY_NOVEL_FRACTION)
        self.summary_width = self.summary_width.new_tensor([width])

    def _pool_foreground(self, gray_frames: Tensor) -> Tensor:
        foregrounds = map(self.extract_foreground, gray_frames.split(FRAME_CHUNK_SIZE))
        return torch.cat([F.adaptive_avg_pool2d(foreground.float(), GRID_SHAPE) for foreground in foregrounds])


def quantize_grayscale(frames: Tensor) -> Tensor:
    """Convert integer frames `[n, channels, H, W]` to 32 gray levels, `[n, H, W]`."""
    gray = frames[:, 0] if frames.shape[1] == 1 else frames.sum(1) // frames.shape[1]
    return gray.to(torch.uint8) >> (8 - int(math.log2(GRAY_LEVEL_COUNT)))  # uint8 division is far slower


def summarize_frames(frames: Tensor) -> Tensor:
    """Return the mean of each channel and the edge strength of integer `frames`, as `[n, channels + 1]`.

    They depend on the textures in view, and change little as a camera turns or moves within a room.
    """
    chunks = frames.split(SUMMARY_CHUNK_SIZE)
    colors = torch.cat([chunk.sum((2, 3)) for chunk in chunks])
    edges = torch.cat([chunk.to(torch.int16).diff(dim=-2).abs_().sum((1, 2, 3)) for chunk in chunks])
    return torch.cat([colors, edges[:, None] * EDGE_WEIGHT / frames.shape[1]], 1) / frames.shape[2:].numel()


def has_moving_camera(random_frames: Tensor, noop_frames: Tensor, is_idle: Tensor) -> bool:
    """Whether actions, rather than flicker or noise, make most steps scene changes. The inputs are those of `fit`."""
    random_changes, noop_changes = (
        _find_scene_changes(frames[:, 1:] != frames[:, :-1]).float() for frames in (random_frames, noop_frames)
    )
    fraction = random_changes.mean()
    return bool(fraction > MOVING_CAMERA_FRACTION and noop_changes[:, is_idle[1:]].mean() < fraction / 2)


def _select_width(widths: Sequence[float], novel_fractions: Sequence[float], target_fraction: float) -> float:
    log_errors = [abs(math.log(max(fraction, 1e-9) / target_fraction)) for fraction in novel_fractions]
    return widths[log_errors.index(min(log_errors))]


def _pool_brightness(frames: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(frames.to(torch.float32).div_(255), FIXED_GRID_SHAPE).mean(1)


def _quantize_brightness(brightness: Tensor, level_count: Tensor | int) -> Tensor:
    # The offset keeps uniform areas off the level boundaries, where rounding errors would decide.
    return (brightness * (level_count * 255 / 256) + 1e-4).floor().to(torch.int16)


def _quantize_means(means: Tensor, level_width: Tensor | float) -> Tensor:
    return (means / level_width + 0.5001).floor().to(torch.int16)  # the offset keeps means off the level boundaries


def _find_changed_pixels(frames: Tensor) -> Tensor:
    """Return `[env, time - 1, H, W]`: the pixels that differ from the previous step, except at scene changes."""
    changed = frames[:, 1:] != frames[:, :-1]
    return changed & ~_find_scene_changes(changed)[..., None, None]


def _find_scene_changes(changed: Tensor) -> Tensor:
    return changed.count_nonzero((2, 3)) >= SCENE_CHANGE_FRACTION * changed.shape[2:].numel()


def _find_action_independent_pixels(frames: Tensor, is_idle: Tensor) -> Tensor:
    """Return `[H, W, GRAY_LEVEL_COUNT]`: the gray levels that each pixel changes from or to at idle steps."""
    env, step, row, column = (_find_changed_pixels(frames) & is_idle[1:, None, None]).nonzero(as_tuple=True)
    mask = torch.zeros(*frames.shape[2:], GRAY_LEVEL_COUNT, dtype=torch.bool, device=frames.device)
    for offset in (0, 1):
        mask[row, column, frames[env, step + offset, row, column].long()] = True
    return mask


def _find_hud_rows(frames: Tensor) -> Tensor:
    """Return `[H]`: rows near an edge that change mostly at isolated steps, as a score does and a sprite does not."""
    changed = _find_changed_pixels(frames).any(-1)
    is_consecutive = changed[:, 1:-1] & (changed[:, 2:] | changed[:, :-2])
    is_hud = 2 * is_consecutive.sum((0, 1)) < changed[:, 1:-1].sum((0, 1))
    margin = round(HUD_ROW_FRACTION * len(is_hud))
    is_hud[margin:-margin] = False
    return is_hud
