"""TIRE: a time-based intrinsic reward for exploration."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from tensordict import NestedKey
from torch import Tensor

from tire_torchrl.errors import InputError, check_choice, check_positive
from tire_torchrl.models.observation_format import ObservationKind
from tire_torchrl.models.running_statistics import EpisodeLengthEstimator
from tire_torchrl.models.schedules import DECAY_FUNCTIONS, Decay
from tire_torchrl.novelty.gates import EmbeddingGate, GateRateMonitor, HashGate
from tire_torchrl.novelty.state_hash import HashKind
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.rollout import Rollout

Gate = Literal["hash", "embedding", "none"]
Kappa = float | Literal["adaptive"]

GATE_SETTINGS = {"hash": {"key", "memory"}, "embedding": {"encoder", "delta", "memory"}, "none": set()}


class TIRE(IntrinsicReward):
    """Time-based intrinsic reward: `beta * exp(-tau / kappa)` on the first visit to a state in an episode.

    `tau` is 1 on an episode's first step, and the start state counts as visited.

    Reference: Hosu, Rebedea and Trausan-Matu, "TIRE", equation 2.

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        beta: Scale of the intrinsic reward.
        kappa: Decay constant, in env steps. `math.inf` disables the decay. "adaptive", which is not in the paper,
            tracks the episode length.
        gate: The first-visit test: a new "hash", an "embedding" far from all stored ones, or "none" (equation 1).
        decay: "exponential", "inverse" for `1 / (1 + tau / kappa)`, or "inverse_sqrt" for its square root.
        key: The hash gate's state hash: "auto" (the default), any other `key` of `Count`, or a function.
        encoder: For the embedding gate, a map from a batch of each of `in_keys` to `[n, size]`, such as the policy's
            encoder. The default is a frozen random network with unit-norm outputs.
        delta: The embedding gate's L2 threshold; 0.5 by default.
        memory: Capacity of each env's episodic memory: 32,768 hashes or 4,096 embeddings by default.
        observation_kind: Overrides the inferred kind of the observations; see `IntrinsicReward`.
        reward_key: TensorDict key of the task's reward.

    Returns:
        A transform that writes `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import TIRE, make_env
        >>> env = make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).append_transform(TIRE(["observation"], kappa=100))
        >>> env.rollout(8)["next", "intrinsic_reward"].shape
        torch.Size([2, 8, 1])
    """

    def __init__(
        self,
        in_keys: Sequence[NestedKey] | NestedKey,
        beta: float = 0.1,
        kappa: Kappa = 500.0,
        *,
        gate: Gate = "hash",
        decay: Decay = "exponential",
        key: HashKind | Callable[[Tensor], Tensor] | None = None,
        encoder: Callable[..., Tensor] | None = None,
        delta: float | None = None,
        memory: int | None = None,
        observation_kind: ObservationKind | Sequence[ObservationKind] = "auto",
        reward_key: NestedKey = "reward",
    ) -> None:
        super().__init__(in_keys, observation_kind=observation_kind, reward_key=reward_key)
        check_positive(beta=beta)
        if isinstance(kappa, str):
            check_choice("kappa", kappa, ["adaptive"])
        else:
            check_positive(kappa=kappa, allow_infinite=True)
        check_choice("gate", gate, get_args(Gate))
        check_choice("decay", decay, DECAY_FUNCTIONS)
        arguments: dict = {"key": key, "encoder": encoder, "delta": delta, "memory": memory}
        settings = {name: value for name, value in arguments.items() if value is not None}
        if unused := sorted(settings.keys() - GATE_SETTINGS[gate]):
            raise InputError(f"{unused[0]} has no effect with gate {gate!r}; omit it or change the gate")
        self.beta = beta
        self.kappa = kappa
        self.decay = decay
        gate_class = EmbeddingGate if gate == "embedding" else HashGate
        self.gate = None if gate == "none" else gate_class(len(self.in_keys), **settings)
        self.length = EpisodeLengthEstimator() if kappa == "adaptive" else None
        self._latest_kappa: Tensor | None = None
        self._monitor = GateRateMonitor()

    def bonus(self, rollout: Rollout) -> Tensor:
        kappa: Any = self.kappa
        if self.length is not None:
            kappa = self._latest_kappa = self.length(rollout.episode_step)
        bonus = self.beta * DECAY_FUNCTIONS[self.decay](rollout.episode_step.double() / kappa)
        if self.gate is None:
            return bonus
        is_first_visit = self.gate(rollout)
        if self.update_state:
            call_on_host(self._monitor, is_first_visit, rollout.episode_step)
        return bonus * is_first_visit

    def diagnostics(self) -> dict[str, float]:
        return {} if self._latest_kappa is None else {"kappa": self._latest_kappa[-1].item()}
