"""The base class of the bonuses that have networks."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias, TypedDict, get_args

import torch
from tensordict import NestedKey
from torch import Tensor
from torch.nn.parameter import is_lazy

from tire_torchrl.errors import InputError, check_choice, check_integer
from tire_torchrl.models.architectures import DEFAULT_ARCHITECTURE, Architecture, ArchitectureName
from tire_torchrl.models.distillation import Distillation
from tire_torchrl.models.dynamics import DEFAULT_MAX_ACTION_COUNT, ActionCounts, ForwardModel, InverseModel
from tire_torchrl.models.networks import freeze_parameters
from tire_torchrl.models.observation_encoder import (
    CustomEncoder,
    DefaultEncoder,
    Encoder,
    InputPreprocessor,
    ObservationEncoder,
)
from tire_torchrl.models.observation_format import ObservationKind
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.transforms.rollout import Rollout

InKeys: TypeAlias = Sequence[NestedKey] | NestedKey

DEFAULT_FEATURE_SIZE = 64
DEFAULT_HIDDEN_SIZE = 128


class LearnedRewardKwargs(TypedDict, total=False):
    """The keyword arguments of `LearnedReward`, which every subclass forwards."""

    encoder: Encoder | None
    architecture: ArchitectureName
    features: int
    width: int
    choices: ActionCounts
    seed: int
    observation_kind: ObservationKind | Sequence[ObservationKind]
    reward_key: NestedKey


class LearnedReward(IntrinsicReward):
    """A bonus whose networks infer their shapes from the first batch. Minimize the terms of `make_loss()`.

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        encoder: A custom module or function from one unprocessed batch per key of `in_keys` to `[n, size]`. The
            default is a Nature CNN on each image, then one hidden layer on those features and all other observations.
        architecture: The built-in encoder's layers: "default", or "paper" for those of the method's authors.
        features: The output size of the default encoder.
        width: The size of each hidden layer.
        choices: The maximum number of discrete actions. For multi-discrete actions, a list with that of each component.
        seed: The seed of the initial parameters.
        observation_kind: Overrides the inferred kind of the observations; see `IntrinsicReward`.
        reward_key: The TensorDict key of the task reward.

    Returns:
        A transform that writes the subclass's `bonus` to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import LearnedReward, make_env
        >>> class FeatureNorm(LearnedReward):
        ...     def __init__(self, in_keys):
        ...         super().__init__(in_keys)
        ...         self.encoder = self.make_encoder(trainable=False)
        ...
        ...     def bonus(self, rollout):
        ...         return self.encoder(rollout.next_observations).norm(dim=-1)
        >>> batch = make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8)
        >>> FeatureNorm(["observation"])(batch)["next", "intrinsic_reward"].shape
        torch.Size([2, 8, 1])
    """

    paper_architecture: ClassVar[Architecture | None] = None
    paper_target_architecture: ClassVar[Architecture | None] = None  # if it differs from the predictor's
    _custom_encoder: Encoder | None
    _is_materialized = False

    def __init__(
        self,
        in_keys: InKeys,
        *,
        encoder: Encoder | None = None,
        architecture: ArchitectureName = "default",
        features: int = DEFAULT_FEATURE_SIZE,
        width: int = DEFAULT_HIDDEN_SIZE,
        choices: ActionCounts = DEFAULT_MAX_ACTION_COUNT,
        seed: int = 0,
        observation_kind: ObservationKind | Sequence[ObservationKind] = "auto",
        reward_key: NestedKey = "reward",
    ) -> None:
        super().__init__(in_keys, observation_kind=observation_kind, reward_key=reward_key)
        check_integer(2, features=features)
        check_integer(width=width)
        for count in choices if isinstance(choices, Sequence) else [choices]:
            check_integer(choices=count)
        if encoder is not None and not callable(encoder):
            raise InputError(f"encoder is {encoder!r}, which is not callable; pass a module or a function")
        check_choice("architecture", architecture, get_args(ArchitectureName))
        self._architecture = self._target_architecture = DEFAULT_ARCHITECTURE
        if architecture == "paper":
            if encoder is not None:
                raise InputError("architecture='paper' has no effect with a custom encoder; omit one of them")
            if self.paper_architecture is None:
                raise InputError(f"{type(self).__name__} has no architecture='paper'; omit it, or pass an encoder")
            self._architecture = self.paper_architecture
            self._target_architecture = self.paper_target_architecture or self.paper_architecture
        self.architecture = architecture
        self.features = features
        self.width = width
        self.choices = choices
        self._seed = 100 * seed
        self.__dict__["_custom_encoder"] = encoder  # registered by the submodule that calls it

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        results = super().compute(rollout)
        if not self._is_materialized and rollout.action is not None:
            if any(map(is_lazy, self.parameters())):
                with torch.random.fork_rng():
                    self.loss(rollout)  # materializes the networks that only the loss calls
            self._is_materialized = True
        return results

    def next_seed(self) -> int:
        """Return a new seed for another network."""
        self._seed += 2
        return self._seed

    def make_encoder(self, trainable: bool = True) -> ObservationEncoder:
        """Return a module from a rollout's observations to features `[env, time, size]`, on `encoder` if given."""
        seed = self.next_seed()
        if self._custom_encoder is not None:
            return ObservationEncoder(CustomEncoder(self._custom_encoder, trainable), None)
        network = DefaultEncoder(len(self.in_keys), self.features, self.width, seed, self._architecture)
        if not trainable:
            freeze_parameters(network)
        return ObservationEncoder(
            network, InputPreprocessor(len(self.in_keys), grid_scale=self._architecture.grid_scale)
        )

    def make_distillation(self, **options: Any) -> Distillation:
        """Return a module from a rollout's observations to RND's prediction errors `[env, time, features]`.

        Args:
            **options: The variants of DRND, SND and CFN: `target_count`, `train_target` and `standardize_images`.
        """
        architectures = self._architecture, self._target_architecture
        return Distillation(
            len(self.in_keys),
            self._custom_encoder,
            self.features,
            self.width,
            self.next_seed(),
            architectures,
            **options,
        )

    def make_inverse_model(self) -> InverseModel:
        """Return a module from `(features, next_features, rollout)` to the loss of its action prediction."""
        return InverseModel(self.width, self.next_seed(), self.choices)

    def make_forward_model(self, members: int | None = None) -> ForwardModel:
        """Return a module from `(features, rollout)` to predicted next features; an ensemble if `members` is given."""
        return ForwardModel(self.width, self.next_seed(), self.choices, members)
