"""The frozen random encoder of TIRE's embedding gate."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tire_torchrl.models.architectures import NATURE_CNN
from tire_torchrl.models.networks import UNUSED_LAYER_SHAPE, LazyNetwork, freeze_parameters
from tire_torchrl.models.observation_format import FormatConsumer, ObservationFormat
from tire_torchrl.models.running_statistics import to_exact_float

LAYER_COUNT = len(NATURE_CNN.layers) + 1
EMBEDDING_SIZE = 128


class RandomEncoder(FormatConsumer):
    """Maps observations `[n, ...]` to unit vectors, with `EMBEDDING_SIZE` elements for each of `key_count` keys."""

    def __init__(self, key_count: int) -> None:
        super().__init__()
        self.networks = nn.ModuleList(_RandomNetwork(seed=LAYER_COUNT * key) for key in range(key_count))
        freeze_parameters(self)

    def forward(self, *observations: Tensor) -> Tensor:
        embeddings = [
            F.normalize(self.networks[index](batch, self.get_format(index, batch)))
            for index, batch in enumerate(observations)
        ]
        return torch.cat(embeddings, 1) / math.sqrt(len(embeddings))


class _RandomNetwork(LazyNetwork):
    """A Nature CNN for images, and random Fourier features for other observations.

    Normalized Fourier features are 0.5 apart when the observations differ by about 0.5 (root mean square).
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.cnn = NATURE_CNN.build(bias=False)
        self.projection = nn.LazyLinear(EMBEDDING_SIZE, bias=False)

    def forward(self, batch: Tensor, format_: ObservationFormat) -> Tensor:
        if format_.is_convolutional:
            images = format_.to_unit_range(format_.to_channels_first(batch))
            shapes, output_size = NATURE_CNN.compute_shapes(images.shape[1:])
            self.materialize([*shapes, (EMBEDDING_SIZE, output_size)])
            return self.projection(self.cnn(images).flatten(1))
        vectors = to_exact_float(batch.reshape(len(batch), -1))
        self.materialize([*[UNUSED_LAYER_SHAPE] * len(NATURE_CNN.layers), (EMBEDDING_SIZE // 2, vectors.shape[1])])
        angles = F.linear(vectors, self.projection.weight.to(vectors.dtype))
        return torch.cat([angles.cos(), angles.sin()], 1).float()

    def reset_parameters(self) -> None:
        weights = [weight for weight in self.parameters() if weight.size() != UNUSED_LAYER_SHAPE]
        for seed, weight in enumerate(weights, self.seed):
            samples = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            weight.copy_(samples / math.sqrt(weight[0].numel()))
