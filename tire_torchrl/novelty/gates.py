"""Gates: tests of whether each step of a rollout reaches a state that is new in its episode."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tire_torchrl.models.random_encoder import RandomEncoder
from tire_torchrl.novelty.episodic_memory import (
    DEFAULT_EPISODE_CAPACITY,
    EpisodicHashCounts,
    VisitedEmbeddings,
    VisitedHashes,
)
from tire_torchrl.novelty.input_statistics import VectorStandardizer
from tire_torchrl.novelty.state_hash import HashKind, StateHasher
from tire_torchrl.static_shapes import find_candidates
from tire_torchrl.transforms.rollout import Rollout
from tire_torchrl.transforms.state import Stateful, UnregisteredModule

ENCODER_BATCH_SIZE = 1024  # bounds an encoder's activations on long rollouts
MIN_MONITORED_STEPS_PER_ENV = 256
MIN_MONITORED_STEPS = 2000


class HashGate(Stateful):
    """True on the first visit to a state hash in an episode."""

    def __init__(
        self,
        input_count: int,
        key: HashKind | Callable[[Tensor], Tensor] = "auto",
        memory: int = DEFAULT_EPISODE_CAPACITY,
    ) -> None:
        super().__init__()
        self.hasher = StateHasher(key, input_count)
        self.visited = VisitedHashes(memory)

    def forward(self, rollout: Rollout) -> Tensor:
        return self.visited(*self.hash_states(rollout), rollout.start)

    def hash_states(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return the hashes `[env, time]` of the start states (valid where `rollout.start`) and of the next states."""
        return _encode_transitions(self.hasher, rollout)


class EpisodeCounts(Stateful):
    """N(s') within the episode, including the current visit and the start state."""

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.hasher = StateHasher("auto", input_count)
        self.counts = EpisodicHashCounts()

    def forward(self, rollout: Rollout) -> Tensor:
        hashes, next_hashes = rollout.encoded(self.hasher)
        return self.counts(hashes, next_hashes, rollout.start, rollout.episode_step)


class EmbeddingGate(Stateful):
    """True if the next state's embedding is farther than `delta` from every embedding stored in its episode."""

    def __init__(
        self, input_count: int, encoder: Callable[..., Tensor] | None = None, delta: float = 0.5, memory: int = 4096
    ) -> None:
        super().__init__()
        self.encoder = RandomEncoder(input_count) if encoder is None else UnregisteredModule(encoder)
        self.standardizer = VectorStandardizer(input_count) if encoder is None else None
        self.visited = VisitedEmbeddings(delta, memory)

    def forward(self, rollout: Rollout) -> Tensor:
        return self.visited(*_encode_transitions(self._embed_states, rollout), rollout.start)

    def _embed_states(self, observations: Sequence[Tensor]) -> Tensor:
        observations = observations if self.standardizer is None else self.standardizer(observations)
        batches = zip(*(each.flatten(0, 1).split(ENCODER_BATCH_SIZE) for each in observations), strict=True)
        return torch.cat([self.encoder(*batch) for batch in batches]).reshape(*observations[0].shape[:2], -1)


class GateRateMonitor:
    """Warns once, early in training, if a gate is true on almost no steps or on almost all."""

    def __init__(self) -> None:
        self.steps_per_env = 0
        self.step_count = 0
        self.sums = torch.zeros(2)
        self.is_finished = False

    def __call__(self, is_first_visit: Tensor, episode_step: Tensor) -> None:
        if self.is_finished:
            return
        self.steps_per_env += episode_step.shape[1]
        self.step_count += episode_step.numel()
        self.sums = self.sums.to(episode_step.device) + torch.stack([is_first_visit.sum(), episode_step.sum()])
        self.is_finished = self.steps_per_env >= MIN_MONITORED_STEPS_PER_ENV and self.step_count >= MIN_MONITORED_STEPS
        if not self.is_finished:
            return
        fraction, mean_episode_step = (self.sums / self.step_count).tolist()
        if fraction < 0.01:
            expected, hint = "at least 1%", "a finer key or a smaller delta"
        elif fraction > 0.9 and mean_episode_step > 50:  # in a short episode, every state can be new
            expected, hint = "at most 90%, or it rewards survival", "a coarser key or a larger delta"
        else:
            return
        warnings.warn(
            f"intrinsic_reward was nonzero on {fraction:.1%} of the first {self.step_count:,} steps "
            f"(expected {expected}); call calibrate(env) with key='auto', or choose {hint}",
            stacklevel=2,
        )


def _encode_transitions(encode: Callable[[Sequence[Tensor]], Tensor], rollout: Rollout) -> tuple[Tensor, Tensor]:
    """Return the codes of the observations (valid only where `rollout.start`) and of all next observations."""
    next_codes = encode(rollout.next_observations)
    indices = find_candidates(rollout.start)
    if not len(indices[0]):
        return next_codes, next_codes
    return next_codes.index_put(indices, encode([each[indices][None] for each in rollout.observations])[0]), next_codes
