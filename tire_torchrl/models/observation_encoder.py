"""The observation encoders of the learned bonuses, and their input preprocessing."""

import math
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from tire_torchrl.errors import InputError
from tire_torchrl.models.architectures import Architecture
from tire_torchrl.models.networks import MAX_IMAGE_BATCH_SIZE, UNUSED_LAYER_SHAPE, LazyNetwork
from tire_torchrl.models.observation_format import FormatConsumer, has_image_shape, to_channels_last
from tire_torchrl.models.observation_normalizer import ObservationNormalizer
from tire_torchrl.models.running_statistics import to_exact_float
from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.static_shapes import has_static_shapes
from tire_torchrl.transforms.state import LazyModule

Encoder = Callable[..., Tensor]

DEDUPLICATION_MIN_BATCH = 128
# Integer observations with at most this many elements are treated as categorical and binary-encoded.
MAX_CATEGORICAL_ELEMENTS = 16
CATEGORICAL_CODE_SIZE = 16


class InputPreprocessor(FormatConsumer):
    """Converts images to `[n, channels, H, W]` floats, and other observations to standardized `[n, size]` floats.

    Args:
        key_count: The number of observation keys.
        newest_frame_only: Keep only the newest frame of a frame stack.
        standardize_images: Standardize each pixel too, as RND does.
        grid_scale: If given, a grid of symbols is multiplied by this and laid out as an image.
    """

    def __init__(
        self,
        key_count: int,
        newest_frame_only: bool = False,
        standardize_images: bool = False,
        grid_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.grid_scale = grid_scale
        self.newest_frame_only = newest_frame_only
        self.standardize_images = standardize_images
        self.normalizers: Any = nn.ModuleList(ObservationNormalizer() for _ in range(key_count))

    def forward(self, network: Encoder, *observations: Tensor) -> Tensor:
        """Apply `network` to the preprocessed `observations`."""
        is_symbolic = not any(batch.is_floating_point() or has_image_shape(batch.shape[1:]) for batch in observations)
        # Encoding each distinct observation once halves RND's CPU time on MiniGrid, but would synchronize a GPU.
        can_deduplicate = is_symbolic and observations[0].is_cpu and not has_static_shapes()
        if not (can_deduplicate and len(observations[0]) >= DEDUPLICATION_MIN_BATCH):
            return network(*starmap(self._preprocess, enumerate(observations)))
        hashes, inverse = hash_rows(observations).unique(return_inverse=True)
        unique_indices = torch.empty_like(hashes).scatter_(0, inverse, torch.arange(len(inverse)))
        if self.normalizers[0].update_statistics:  # the statistics include duplicates
            inputs = [self._preprocess(*item).index_select(0, unique_indices) for item in enumerate(observations)]
        else:
            inputs = [
                self._preprocess(key, batch.index_select(0, unique_indices)) for key, batch in enumerate(observations)
            ]
        return network(*inputs).index_select(0, inverse)

    def _preprocess(self, index: int, batch: Tensor) -> Tensor:
        normalizer = self.normalizers[index]
        format_ = self.get_format(index, batch)
        if format_.is_convolutional:
            images = format_.get_newest_frame(batch) if self.newest_frame_only else format_.to_channels_first(batch)
            images = format_.to_unit_range(to_channels_last(images))
            return normalizer(images) if self.standardize_images else images
        if format_.is_grid and self.grid_scale is not None:
            return format_.to_channels_first(batch).float() * self.grid_scale
        batch = batch.reshape(len(batch), -1)
        if not batch.is_floating_point() and batch.shape[1] <= MAX_CATEGORICAL_ELEMENTS:
            return normalizer(encode_integers(batch))
        return normalizer(to_exact_float(batch)).float()


def encode_integers(values: Tensor) -> Tensor:
    """Map integers `[n, size]` to floats `[n, 16 * size]`, injectively. An int16 becomes its 16 bits.

    Element `j` of a code is the number formed by bits `j`, `j + 16`, `j + 32` and `j + 48`.
    """
    values = values.long()
    values = values + 2 * (values & 2 ** (CATEGORICAL_CODE_SIZE - 1))  # clears the sign extension of an int16
    bits = values[..., None] >> torch.arange(64, device=values.device) & 1
    words = bits.unflatten(-1, (-1, CATEGORICAL_CODE_SIZE))
    return (words << torch.arange(words.shape[2], device=values.device)[:, None]).sum(2).flatten(1).float()


class DefaultEncoder(LazyNetwork):
    """Maps preprocessed observations to `[n, feature_size]`: a CNN on each image, then fully connected layers.

    An optimizer may receive the parameters before the first batch, so each key has a CNN. A vector's stays empty.
    """

    def __init__(
        self, key_count: int, feature_size: int, hidden_size: int, seed: int, architecture: Architecture
    ) -> None:
        super().__init__(seed)
        self.architecture = architecture
        self.feature_size = feature_size
        self.hidden_size = hidden_size
        self.layer_sizes = [math.ceil(factor * hidden_size) for factor in architecture.hidden_widths]
        self.cnns = nn.ModuleList(architecture.cnn.build() for _ in range(key_count))
        self.hidden_layers = [nn.LazyLinear(size) for size in self.layer_sizes]
        for index, layer in enumerate(self.hidden_layers):
            self.add_module(f"hidden_{index}" if index else "hidden", layer)
        self.activation = architecture.activation(inplace=True)
        self.output: nn.Module = nn.Identity()
        if architecture.has_output_layer:
            self.output = nn.LazyLinear(feature_size)
            self.layer_sizes.append(feature_size)

    def forward(self, *inputs: Tensor) -> Tensor:
        shapes = []
        input_size = 0
        for batch in inputs:
            if batch.ndim > 2:
                cnn_shapes, size = self.architecture.cnn.compute_shapes(batch.shape[1:])
            else:
                cnn_shapes, size = [UNUSED_LAYER_SHAPE] * len(self.architecture.cnn.layers), batch.shape[1]
            shapes += cnn_shapes
            input_size += size
        if not self.layer_sizes and all(batch.ndim == 2 for batch in inputs):
            raise InputError("architecture='paper' needs an image or a grid, but the inputs are vectors; omit it")
        self.materialize([*shapes, *zip(self.layer_sizes, [input_size, *self.layer_sizes], strict=False)])
        vectors = [
            cnn(batch).permute(0, 2, 3, 1).flatten(1) if batch.ndim > 2 else batch
            for cnn, batch in zip(self.cnns, inputs, strict=True)
        ]
        features = vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)
        for layer in self.hidden_layers:
            features = layer(features)
            if self.architecture.cnn.has_layer_norm:
                features = nn.functional.layer_norm(features, features.shape[1:])
            features = self.activation(features)
        return self.output(features)


class CustomEncoder(LazyModule):
    """Wraps a user's encoder. It is in training mode only inside a loss, so batch statistics never affect a bonus."""

    def __init__(self, encoder: Encoder, trainable: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.trainable = trainable and isinstance(encoder, nn.Module)

    def forward(self, *observations: Tensor) -> Tensor:
        is_training = self.trainable and torch.is_grad_enabled()
        modes = {module: module.training for module in self.modules()}  # the policy may share the encoder
        self.train(is_training)
        with torch.set_grad_enabled(is_training):
            features = self.encoder(*observations)
        for module, mode in modes.items():
            module.training = mode
        if features.shape[:1] != observations[0].shape[:1] or features[0].numel() < 2:
            raise InputError(
                f"encoder returned shape {list(features.shape)} for n={len(observations[0])} observations; "
                "return [n, size] with size of at least 2"
            )
        return features.reshape(len(features), -1).float()


class ObservationEncoder(nn.Module):
    """Maps observations `[env, time, ...]` to the features `[env, time, size]` of `network`."""

    def __init__(self, network: nn.Module, preprocessor: InputPreprocessor | None) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.network = network

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        return encode_in_batches(self.network, self.preprocessor, observations)


def encode_in_batches(network: Encoder, preprocessor: nn.Module | None, observations: Sequence[Tensor]) -> Tensor:
    """Apply `network` to `[env, time, ...]` observations, at most `MAX_IMAGE_BATCH_SIZE` images at a time."""
    encode = network if preprocessor is None else lambda *batches: preprocessor(network, *batches)
    batches = [observation.flatten(0, 1) for observation in observations]
    if len(batches[0]) > MAX_IMAGE_BATCH_SIZE and any(has_image_shape(batch.shape[1:]) for batch in batches):
        features = torch.cat(list(map(encode, *(batch.split(MAX_IMAGE_BATCH_SIZE) for batch in batches))))
    else:
        features = encode(*batches)
    return features.unflatten(0, observations[0].shape[:2])
