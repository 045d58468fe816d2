"""State hashes: 64-bit values that are equal when two observations count as the same state."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from tire_torchrl.errors import InputError, check_choice
from tire_torchrl.models.observation_format import ObservationFormat
from tire_torchrl.novelty.channel_mask import ChannelMask, is_binary_grid
from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.novelty.image_cells import LEVEL_COUNTS, ImageCells
from tire_torchrl.novelty.input_statistics import InputStatistics, can_be_vector
from tire_torchrl.novelty.novel_fraction import MAX_NOVEL_FRACTION, compute_novel_fraction
from tire_torchrl.transforms.rollout import Rollout

HashKind = Literal["auto", "exact", "frame", "simhash", "centered-simhash", "fixed-cells"]

SIMHASH_BITS = 128
BUCKET_DIMENSIONS = 8
BUCKET_WIDTH = 0.25  # in standard deviations
BUCKET_WIDTH_FACTORS = [2 ** (power / 4) for power in range(25)]  # the candidates of `fit_bucket_width`
WIDENED_NOVEL_FRACTION = 0.5  # below `MAX_NOVEL_FRACTION`, as a margin for the sampling error of a few episodes
SAMPLE_ENV_COUNT = 8
PINNED_ENV_COUNT = 256
MIN_BACKGROUND_FRAME_COUNT = 16  # the mean of fewer frames is mostly their foreground
BACKGROUND_TOLERANCE = 8  # smaller differences from the mean frame are ignored, in 256ths


class StateHasher(InputStatistics):
    """Map observations `[env, time, ...]` to hashes `[env, time]` that are equal across processes.

    A refit during the warm-up changes the hash function. The observations of the warm-up are therefore pinned to their
    first hash, so that an exact repeat is still the same state.

    Args:
        kind: "exact" hashes every byte. "frame" does too, but takes only the newest frame of an image. The other kinds
            hash symbols exactly, float vectors by bucket, and the newest frame of an image by calibrated cells
            ("auto"), Go-Explore's cells ("fixed-cells"), a 128-bit "simhash", or a SimHash of its difference from the
            mean frame ("centered-simhash"). A function maps a batch `[n, ...]` of each observation to codes `[n, ...]`.
        input_count: The number of observations in a rollout.
        selection: The observations of a rollout that are the inputs.
        of_changes: Whether the inputs are differences across a step, which have no background.
    """

    pinned_hashes: Tensor

    def __init__(
        self,
        kind: HashKind | Callable[[Tensor], Tensor] = "auto",
        input_count: int = 1,
        selection: slice = slice(None),
        of_changes: bool = False,
    ) -> None:
        super().__init__(input_count)
        if not callable(kind):
            check_choice("key", kind, get_args(HashKind))
        self.kind = kind
        self.selection = selection
        self.first_index = range(input_count)[selection][0]
        self.of_changes = of_changes
        self.is_exact = callable(kind) or kind in ("exact", "frame")
        self.cells: Any = nn.ModuleList(ImageCells() for _ in range(input_count))
        self.channel_masks: Any = nn.ModuleList(ChannelMask() for _ in range(input_count))
        self.add_state("pinned_hashes", torch.zeros(2, 0, dtype=torch.int64))  # sorted exact hashes; state hashes

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        inputs = self._prepare_inputs(observations)
        codes = [self._encode(index, *item) for index, item in enumerate(inputs)]
        hashes = hash_rows(codes)
        if self.pinned_hashes.shape[1]:
            exact_hashes = hash_rows([batch for batch, _ in inputs])
            indices = torch.searchsorted(self.pinned_hashes[0, :-1], exact_hashes)
            pinned_exact_hashes, pinned_hashes = self.pinned_hashes.index_select(1, indices)
            hashes = torch.where(pinned_exact_hashes == exact_hashes, pinned_hashes, hashes)
        return hashes.view(observations[0].shape[:2])

    def get_format(self, index: int, batch: Tensor) -> ObservationFormat:
        return super().get_format(self.first_index + index, batch)

    def select_inputs(self, rollout: Rollout) -> Sequence[Tensor]:
        """Return the selected next observations, or their differences across each step."""
        if not self.of_changes:
            return rollout.next_observations[self.selection]
        pairs = zip(rollout.next_observations[self.selection], rollout.observations[self.selection], strict=True)
        return [_to_signed(next_observation) - _to_signed(observation) for next_observation, observation in pairs]

    def extract_frames(self, observations: Tensor, index: int = 0) -> Tensor:
        """Return the newest frames `[env, time, channels, H, W]` of image input `index`, as integers up to 255."""
        format_ = self.get_format(index, observations[0])
        frames = format_.to_gray_levels(format_.get_newest_frame(observations.flatten(0, 1)), self.of_changes)
        return frames.unflatten(0, observations.shape[:2])

    def sample_frames(self, rollout: Rollout, convert: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
        """Return `convert` of the frames to which `ImageCells` are fitted, as `[env, time, ...]` by input index."""
        samples = {index: self.extract_frames(images, index) for index, images in self._select_images(rollout, "auto")}
        return {i: convert(each.flatten(0, 1)).unflatten(0, each.shape[:2]) for i, each in samples.items()}

    def sample_vectors(self, rollout: Rollout) -> dict[int, Tensor]:
        """Return the inputs `[env, time, ...]` that `fit_bucket_width` may need, by input index."""
        return dict(self._select_samples(rollout, "auto", can_be_vector))

    def sample_binary_grids(self, rollout: Rollout) -> dict[int, Tensor]:
        """Return the grids `[env, time, ...]` that `ChannelMask.fit` needs, by input index."""
        return {index: grids.bool() for index, grids in self._select_samples(rollout, "auto", is_binary_grid)}

    def fit_bucket_width(self, samples: dict[int, Tensor], episode_ids: Tensor) -> None:
        """Widen the buckets of all float vectors equally, if more than `MAX_NOVEL_FRACTION` of the steps are new.

        Args:
            samples: The results of `sample_vectors` for a random rollout, to which the moments are already fitted.
            episode_ids: The episode id of each of its steps, `[env, time]`.
        """
        vectors = {self.moments[i]: each for i, each in samples.items() if self.get_format(i, each[0]).kind == "vector"}
        if not vectors:
            return
        scores = [each.reshape(episode_ids.numel(), -1) / moments.fitted_std for moments, each in vectors.items()]
        for factor in BUCKET_WIDTH_FACTORS:
            buckets = torch.cat([_compute_buckets(each / factor) for each in scores], 1)
            limit = MAX_NOVEL_FRACTION if factor == 1 else WIDENED_NOVEL_FRACTION
            if compute_novel_fraction(buckets, episode_ids) <= limit:
                break
        for moments in vectors:
            moments.fitted_std = moments.fitted_std * factor  # A hasher uses it only as the unit of its buckets.

    def observe(self, rollout: Rollout) -> None:
        if self.is_exact:
            return
        super().observe(rollout)
        for index, images in self._select_images(rollout, "auto"):
            self.cells[index].observe(self.extract_frames(images, index))
        for index, images in self._select_images(rollout, "centered-simhash"):
            self.moments[index].observe(self.extract_frames(images, index))

    def refit(self, is_final: bool) -> None:
        super().refit(is_final)
        for cells in self.cells:
            cells.refit_level_count(is_final)
        for moments in self.moments:
            if moments.count < MIN_BACKGROUND_FRAME_COUNT:
                moments.fitted_mean = moments.fitted_mean[:0]

    def calibrate_step(self, rollout: Rollout, refit: bool, is_final: bool) -> None:
        inputs = self.select_inputs(rollout)
        has_vectors = any(can_be_vector(self.get_format(index, each[0]), each) for index, each in enumerate(inputs))
        has_images = self._select_images(rollout, "auto") or self._select_images(rollout, "centered-simhash")
        if self.is_exact or not (has_vectors or has_images):
            return
        if not self.of_changes:
            self._pin_hashes(rollout.observations[self.selection])
        super().calibrate_step(rollout, refit, is_final)
        self._pin_hashes(inputs)
        has_moments = any(moments.fitted_std.numel() for moments in self.moments)
        if is_final and not has_moments and all(cells.level_count == LEVEL_COUNTS[0] for cells in self.cells):
            self.pinned_hashes = self.pinned_hashes[:, :0].clone()  # the hash function is the initial one

    def _pin_hashes(self, observations: Sequence[Tensor]) -> None:
        observations = [values[:PINNED_ENV_COUNT] for values in observations]
        exact_hashes = hash_rows([batch for batch, _ in self._prepare_inputs(observations)])
        pairs = torch.cat([self.pinned_hashes, torch.stack([exact_hashes, self(observations).flatten()])], 1)
        distinct, inverse = pairs[0].unique(return_inverse=True)
        self.pinned_hashes = torch.stack([distinct, torch.empty_like(distinct).scatter_(0, inverse, pairs[1])])

    def _select_images(self, rollout: Rollout, kind: HashKind) -> list[tuple[int, Tensor]]:
        """Return the first envs of each image input with its index, if this hasher fits `kind` to images."""
        return self._select_samples(rollout, kind, lambda format_, _: format_.is_image)

    def _select_samples(
        self, rollout: Rollout, kind: HashKind, predicate: Callable[[ObservationFormat, Tensor], bool]
    ) -> list[tuple[int, Tensor]]:
        inputs = enumerate(self.select_inputs(rollout) if self.kind == kind and not self.of_changes else ())
        return [(i, each[:SAMPLE_ENV_COUNT]) for i, each in inputs if predicate(self.get_format(i, each[0]), each)]

    def _prepare_inputs(self, observations: Sequence[Tensor]) -> list[tuple[Tensor, ObservationFormat]]:
        """Return each input as a flat batch with its format. Most kinds reduce an image to its newest frame."""
        inputs = []
        for index, values in enumerate(observations):
            batch = values.flatten(0, 1)
            format_ = self.get_format(index, batch)
            if format_.is_image and self.kind != "exact" and not callable(self.kind):
                batch = format_.get_newest_frame(batch)
                batch = batch if self.kind == "frame" else format_.to_gray_levels(batch, self.of_changes)
            inputs.append((batch, format_))
        return inputs

    def _encode(self, index: int, batch: Tensor, format_: ObservationFormat) -> Tensor:
        if callable(self.kind):
            code = self.kind(batch)
            if code.shape[:1] != batch.shape[:1]:
                raise InputError(
                    f"key returned shape {list(code.shape)} for {len(batch)} observations; return [n, ...]"
                )
            return code
        if self.is_exact or format_.kind in ("symbols", "one-hot"):
            return self.channel_masks[index](batch)
        if format_.is_image and self.kind in ("auto", "fixed-cells"):
            return self.cells[index](batch)
        moments = self.moments[index]
        values = batch.reshape(len(batch), -1)
        if not format_.is_image:
            std = moments.fitted_std
            return _compute_buckets(moments.check_size(values, std) / std) if std.numel() else batch
        if not moments.fitted_mean.numel():
            return _compute_simhash(values)
        mean_frame = (moments.fitted_mean + 0.50000123).to(torch.int16)  # the offset avoids ties in rounding
        foreground = moments.check_size(values, mean_frame) - mean_frame
        return _compute_simhash(foreground.div_(BACKGROUND_TOLERANCE, rounding_mode="trunc"))


def _to_signed(values: Tensor) -> Tensor:
    """Cast to a dtype in which a difference does not wrap around."""
    return values.to(torch.promote_types(values.dtype, torch.int16))


def _compute_simhash(pixels: Tensor) -> Tensor:
    """Return the signs of random projections of `pixels`. Integer values keep the sums exact in any order."""
    hyperplanes = _make_hyperplanes(pixels.shape[1], pixels.device)
    return torch.cat([chunk.float() @ hyperplanes > 0 for chunk in pixels.split(1024)])


@cache
def _make_hyperplanes(size: int, device: torch.device) -> Tensor:
    return hash_rows([torch.arange(size * SIMHASH_BITS)]).sign().float().view(size, SIMHASH_BITS).to(device)


def _compute_buckets(vectors: Tensor) -> Tensor:
    """Round to bucket indices. Long vectors are first projected, which preserves distances on average."""
    if vectors.shape[1] > BUCKET_DIMENSIONS:
        vectors = vectors @ _make_projection(vectors.shape[1], vectors.device)
    return (vectors / BUCKET_WIDTH).round().long()


@cache
def _make_projection(size: int, device: torch.device) -> Tensor:
    bits = hash_rows([torch.arange(size * BUCKET_DIMENSIONS)]) >> 11  # unlike an RNG, equal in every torch version
    uniform = bits.double().view(size, BUCKET_DIMENSIONS) / 2**52
    return (uniform * (3 / size) ** 0.5).to(device)
