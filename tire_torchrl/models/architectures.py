"""The layers of a learned bonus's encoder: our default, and those of each method's authors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import nn

from tire_torchrl.models.networks import Shape

ArchitectureName = Literal["default", "paper"]
Activation = Callable[..., nn.Module]


@dataclass(frozen=True)
class CNN:
    """A stack of convolutions, each followed by `activation`."""

    layers: tuple[tuple[int, int, int], ...]
    """The output channels, kernel size and stride of each convolution."""
    activation: Activation = nn.ReLU
    padding: int = 0
    has_layer_norm: bool = False
    pools_first_layer: bool = False

    def build(self, bias: bool = True) -> nn.Sequential:
        """Return the lazy convolutions and their activations."""
        cnn = nn.Sequential()
        for index, (channel_count, kernel_size, stride) in enumerate(self.layers):
            cnn.append(nn.LazyConv2d(channel_count, kernel_size, stride, self.padding, bias=bias))
            if self.has_layer_norm:
                cnn.append(nn.GroupNorm(1, channel_count, affine=False))
            cnn.append(self.activation(inplace=True))
            if self.pools_first_layer and index == 0:
                cnn.append(nn.MaxPool2d(2, ceil_mode=True))
        return cnn

    def compute_shapes(self, image_shape: Sequence[int]) -> tuple[list[Shape], int]:
        """The weight shapes and the flattened output size for a `[channels, H, W]` image. Kernels shrink to fit it."""
        input_count, height, width = image_shape
        shapes: list[Shape] = []
        for index, (channel_count, max_kernel_size, stride) in enumerate(self.layers):
            height, width = (side + 2 * self.padding for side in (height, width))
            kernel_size = min(max_kernel_size, height, width)
            shapes.append((channel_count, input_count, kernel_size, kernel_size))
            input_count = channel_count
            height, width = ((side - kernel_size) // stride + 1 for side in (height, width))
            if self.pools_first_layer and index == 0:
                height, width = ((side + 1) // 2 for side in (height, width))
        return shapes, input_count * height * width


# Mnih et al. (2015), "Human-level control through deep reinforcement learning".
NATURE_CNN = CNN(((32, 8, 4), (64, 4, 2), (64, 3, 1)))


@dataclass(frozen=True)
class Architecture:
    """A CNN on each image, then hidden layers on those features and all other observations, then a linear layer."""

    cnn: CNN = NATURE_CNN
    hidden_widths: tuple[float, ...] = (1,)
    """The size of each hidden layer, as a multiple of the bonus's `width`. They have a layer norm if `cnn` has."""
    activation: Activation = nn.ReLU
    has_output_layer: bool = True
    grid_scale: float | None = None
    """If set, `cnn` also takes grids of symbols, times this. Otherwise a grid is a standardized vector."""
    trunk: "Architecture | None" = None
    """In a distillation, a frozen encoder whose features are the input of the predictor and of the target."""


DEFAULT_ARCHITECTURE = Architecture()

# docs/paper-presets.md names the source of each.
RND_PREDICTOR = Architecture(replace(NATURE_CNN, activation=partial(nn.LeakyReLU, 0.2)), (1, 1))
RND_TARGET = replace(RND_PREDICTOR, hidden_widths=())
DRND_PREDICTOR = Architecture(replace(NATURE_CNN, activation=nn.LeakyReLU), (1, 1))
DRND_TARGET = replace(DRND_PREDICTOR, hidden_widths=())
SND_PREDICTOR = Architecture(CNN(((32, 3, 2), (64, 3, 2), (64, 3, 2), (128, 3, 1)), padding=1), (1, 1), nn.ELU)
SND_TARGET = replace(SND_PREDICTOR, hidden_widths=())
ICM_ENCODER = Architecture(CNN(((32, 3, 2),) * 4, nn.ELU, padding=1), (), has_output_layer=False, grid_scale=1 / 255)
RIDE_CNN = CNN(((32, 3, 2), (32, 3, 2), (128, 3, 2)), nn.ELU, padding=1)
RIDE_ENCODER = Architecture(RIDE_CNN, (), has_output_layer=False, grid_scale=1 / 255)
NOVELD_CNN = CNN(((32, 3, 1), (128, 3, 2), (512, 3, 2)), nn.ELU, padding=1)
NOVELD_TRUNK = Architecture(NOVELD_CNN, (8, 8), has_output_layer=False, grid_scale=1)
NOVELD_PREDICTOR = Architecture(hidden_widths=(8, 8, 1, 1), trunk=NOVELD_TRUNK)
NOVELD_TARGET = Architecture(hidden_widths=(1, 1, 1))
RE3_CNN = CNN(((16, 2, 1), (32, 2, 1), (64, 2, 1)), pools_first_layer=True)
RE3_ENCODER = Architecture(RE3_CNN, (), has_output_layer=False, grid_scale=1)
DEIR_CNN = CNN(((32, 2, 1), (64, 2, 1), (64, 2, 1)), has_layer_norm=True)
DEIR_ENCODER = Architecture(DEIR_CNN, (0.5,), has_output_layer=False, grid_scale=1)
ETD_ENCODER = Architecture(DEIR_CNN, (0.5, 1), grid_scale=1)
