"""Network distillation: a predictor network is trained to match target networks."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tire_torchrl.models.architectures import Architecture
from tire_torchrl.models.networks import MLP, freeze_parameters
from tire_torchrl.models.observation_encoder import (
    CustomEncoder,
    DefaultEncoder,
    Encoder,
    InputPreprocessor,
    encode_in_batches,
)


class Distillation(nn.Module):
    """Maps observations `[env, time, ...]` to the predictor's errors `[env, time, feature_size]`.

    Args:
        key_count: The number of observation keys.
        encoder: A custom encoder. It precedes the predictor, and a copy of it precedes each target.
        feature_size: The output size of each network.
        hidden_size: The size of each hidden layer.
        seed: The predictor's seed. The targets take the next ones.
        architectures: The layers of the predictor and of each target, without a custom encoder.
        target_count: The number of target networks.
        train_target: Whether the targets are trainable.
        standardize_images: Whether each pixel is standardized.
    """

    def __init__(
        self,
        key_count: int,
        encoder: Encoder | None,
        feature_size: int,
        hidden_size: int,
        seed: int,
        architectures: tuple[Architecture, Architecture],
        *,
        target_count: int = 1,
        train_target: bool = False,
        standardize_images: bool = True,
    ) -> None:
        super().__init__()
        trunk = architectures[0].trunk

        def make_network(index: int) -> nn.Module:
            if encoder is None:
                return DefaultEncoder(
                    key_count if trunk is None else 1, feature_size, hidden_size, seed + index, architectures[index > 0]
                )
            wrapped = CustomEncoder(copy.deepcopy(encoder), train_target) if index else CustomEncoder(encoder, True)
            return _EncoderWithHead(wrapped, MLP(hidden_size, seed + index), feature_size)

        grid_scale = (trunk or architectures[0]).grid_scale
        self.preprocessor = (
            InputPreprocessor(key_count, True, standardize_images, grid_scale) if encoder is None else None
        )
        self.trunk = None
        if trunk is not None:
            self.trunk = DefaultEncoder(key_count, feature_size, hidden_size, seed + 1 + target_count, trunk)
            freeze_parameters(self.trunk)
        self.predictor, *targets = map(make_network, range(1 + target_count))
        self.target = targets[0] if target_count == 1 else nn.ModuleList(targets)
        if not train_target:
            freeze_parameters(self.target)

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        return encode_in_batches(self._compute_errors, self.preprocessor, observations)

    def compute_outputs(self, observations: Sequence[Tensor]) -> Tensor:
        """`[env, time, 1 + target_count, feature_size]`: the predictor's output, then each target's."""
        networks = [self.predictor, *(self.target if isinstance(self.target, nn.ModuleList) else [self.target])]

        def stack_outputs(*inputs: Tensor) -> Tensor:
            features = self._apply_trunk(inputs)
            return torch.stack([network(*features) for network in networks], 1)

        return encode_in_batches(stack_outputs, self.preprocessor, observations)

    def _compute_errors(self, *inputs: Tensor) -> Tensor:
        features = self._apply_trunk(inputs)
        return self.predictor(*features) - self.target(*features)

    def _apply_trunk(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs if self.trunk is None else [self.trunk(*inputs)]


class _EncoderWithHead(nn.Module):
    def __init__(self, encoder: nn.Module, head: MLP, feature_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.feature_size = feature_size

    def forward(self, *observations: Tensor) -> Tensor:
        return self.head(self.encoder(*observations), self.feature_size)
