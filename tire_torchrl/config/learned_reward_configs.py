"""The settings of the rewards that have networks."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torchrl.data import TensorSpec

from tire_torchrl.agents.distributions import get_category_counts
from tire_torchrl.config import paper_settings
from tire_torchrl.config.reward_configs import RewardConfig, RewardContext
from tire_torchrl.errors import InputError
from tire_torchrl.models.architectures import ArchitectureName
from tire_torchrl.models.dynamics import DEFAULT_MAX_ACTION_COUNT, ActionCounts
from tire_torchrl.rewards import e3b
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.rewards.cfn import CFN, DEFAULT_FLIP_COUNT
from tire_torchrl.rewards.deir import DEIR
from tire_torchrl.rewards.disagreement import Disagreement
from tire_torchrl.rewards.drnd import DRND
from tire_torchrl.rewards.etd import ETD
from tire_torchrl.rewards.icm import ICM
from tire_torchrl.rewards.learned import DEFAULT_FEATURE_SIZE, DEFAULT_HIDDEN_SIZE
from tire_torchrl.rewards.ngu import NGU
from tire_torchrl.rewards.noveld import NovelD
from tire_torchrl.rewards.re3 import RE3
from tire_torchrl.rewards.ride import RIDE
from tire_torchrl.rewards.rnd import RND
from tire_torchrl.rewards.snd import SND

SEQUENCE_TRAINING = {"bonus_sequence_length": 512, "bonus_minibatch": 2048}


def _get_action_counts(spec: TensorSpec) -> ActionCounts:
    if spec.dtype.is_floating_point:
        return DEFAULT_MAX_ACTION_COUNT
    return get_category_counts(spec).flatten().tolist() if spec.shape else max(DEFAULT_MAX_ACTION_COUNT, spec.n)


@dataclass(frozen=True)
class LearnedConfig(RewardConfig):
    reward: ClassVar[Any]
    is_trainable = True

    features: int = DEFAULT_FEATURE_SIZE
    """The output size of the encoder."""
    width: int = DEFAULT_HIDDEN_SIZE
    """The size of each hidden layer."""

    def build(self, context: RewardContext) -> IntrinsicReward:
        choices = _get_action_counts(context.env.action_spec_unbatched)
        return self.reward(context.env.counted_keys, **vars(self), choices=choices, seed=context.seed)


@dataclass(frozen=True)
class ArchitectureConfig(LearnedConfig):
    architecture: ArchitectureName = "default"
    """paper: the layers of the authors' encoder."""

    def check_flags(self, changed: set[str]) -> None:
        name = self.reward.__name__.lower()
        has_output_layer = self.architecture == "default" or self.reward.paper_architecture.has_output_layer
        if f"{name}.features" in changed and not has_output_layer:
            raise InputError(f"--{name}.features has no effect with --{name}.architecture paper; omit one of them")


@dataclass(frozen=True)
class RNDConfig(ArchitectureConfig):
    """Settings of --reward rnd."""

    reward = RND
    description = "the prediction error on a frozen random network"
    paper = paper_settings.RND


@dataclass(frozen=True)
class ICMConfig(ArchitectureConfig):
    """Settings of --reward icm."""

    reward = ICM
    description = "the error of a forward dynamics model"
    paper = paper_settings.ICM


@dataclass(frozen=True)
class RIDEConfig(ArchitectureConfig):
    """Settings of --reward ride."""

    reward = RIDE
    description = "the change in features, over an episodic visit count"
    paper = paper_settings.RIDE

    squared_loss: bool = True
    """Train on the mean squared error. Otherwise on the error's L2 norm, as the authors' code does."""


@dataclass(frozen=True)
class NGUConfig(LearnedConfig):
    """Settings of --reward ngu."""

    reward = NGU
    description = "episodic k-NN novelty times an RND multiplier"
    paper = paper_settings.NGU

    k: int = 10
    """The number of nearest neighbors."""


@dataclass(frozen=True)
class NovelDConfig(ArchitectureConfig):
    """Settings of --reward noveld."""

    reward = NovelD
    description = "the increase in RND novelty, on first visits"
    paper = paper_settings.NOVELD

    alpha: float = 0.5
    """The coefficient of the previous state's novelty."""
    squared_loss: bool = True
    """Train on the mean squared error. Otherwise on the error's L2 norm, as the authors' code does."""


@dataclass(frozen=True)
class E3BConfig(ArchitectureConfig):
    """Settings of --reward e3b."""

    reward = e3b.E3B
    description = "an elliptical bonus on the episode's features"
    paper = paper_settings.E3B

    features: int = e3b.DEFAULT_FEATURE_SIZE
    """The output size of the encoder."""
    ridge: float = 0.1
    """The regularizer of the covariance."""


@dataclass(frozen=True)
class RE3Config(ArchitectureConfig):
    """Settings of --reward re3."""

    reward = RE3
    description = "the k-NN distance to recent states, without training"
    is_trainable = False
    paper = paper_settings.RE3

    k: int = 3
    """The rank of the neighbor."""
    memory: int = 4096
    """The number of recent states that are stored, over all envs."""
    average_neighbors: bool = False
    """Use the mean distance to the k nearest neighbors."""
    normalize_distance: bool = False
    """Divide the distance by its running standard deviation."""


@dataclass(frozen=True)
class DisagreementConfig(ArchitectureConfig):
    """Settings of --reward disagreement."""

    reward = Disagreement
    description = "the variance of an ensemble of forward models"
    paper = paper_settings.DISAGREEMENT

    models: int = 5
    """The ensemble size."""


@dataclass(frozen=True)
class DEIRConfig(ArchitectureConfig):
    """Settings of --reward deir."""

    reward = DEIR
    description = "episodic observation distance over trajectory distance"
    paper = paper_settings.DEIR
    training_defaults = SEQUENCE_TRAINING


@dataclass(frozen=True)
class ETDConfig(ArchitectureConfig):
    """Settings of --reward etd."""

    reward = ETD
    description = "the learned temporal distance from the episode's states"
    paper = paper_settings.ETD
    training_defaults = SEQUENCE_TRAINING

    gamma: float = 0.99
    """The discount of the future that the distance is learned from."""


@dataclass(frozen=True)
class SNDConfig(ArchitectureConfig):
    """Settings of --reward snd."""

    reward = SND
    description = "the prediction error on a self-supervised network"
    paper = paper_settings.SND

    max_bonus: float = math.inf
    """The bonus is clipped to this."""


@dataclass(frozen=True)
class CFNConfig(ArchitectureConfig):
    """Settings of --reward cfn."""

    reward = CFN
    description = "a pseudo-count, learned from random coin flips"
    paper = paper_settings.CFN

    features: int = DEFAULT_FLIP_COUNT
    """The number of coin flips per visit."""
    memory: int | None = None
    """The number of stored visits. Default: 1,000,000, or as many as fit in 256 MiB if that is fewer."""


@dataclass(frozen=True)
class DRNDConfig(ArchitectureConfig):
    """Settings of --reward drnd."""

    reward = DRND
    description = "the prediction error on several random networks, plus a pseudo-count"
    paper = paper_settings.DRND

    targets: int = 5
    """The number of target networks."""
    alpha: float = 0.95
    """The weight of the prediction error; the pseudo-count term gets 1 - alpha."""
