"""The replay buffers of the off-policy recipes: transitions for DQN and SAC, and sequences for Agent57."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tensordict import TensorDictBase

from tire_torchrl.config.run_config import RunConfig, to_flag
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.errors import InputError, check_range
from tire_torchrl.replay.frame_storage import FrameStorage, to_time_major
from tire_torchrl.replay.prioritized_sampler import PrioritizedSampler
from tire_torchrl.replay.sequence_storage import PrioritizedSequenceSampler, SequenceStorage
from tire_torchrl.replay.sharded_buffer import BufferConfig, ShardedReplayBuffer
from tire_torchrl.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class ReplayConfig(BufferConfig):
    """The replay buffer of transitions."""

    n_step: int = 5
    """Steps of reward before a target bootstraps."""
    prioritized: bool = False
    """Sample by TD error, not uniformly."""
    mix_at_insertion: bool = False
    """Store the mixed reward, so that an annealed weight does not apply to old steps."""

    def check(self) -> None:
        super().check()
        check_range(1, 1000, **{"replay.n_step": self.n_step})

    def check_flags(self, changed: set[str]) -> None:
        """Raise `InputError` if a `replay.*` setting in `changed` has no effect."""
        if not self.prioritized and (unused := sorted(changed & {"replay.alpha", "replay.beta"})):
            raise InputError(f"{to_flag(unused[0])} has no effect without --replay.prioritized True; add that")


class TransitionReplay(ShardedReplayBuffer):
    """A replay buffer of transitions with n-step returns, for TorchRL's `DQNLoss` and `SACLoss`.

    Args:
        config: The buffer's settings.
        run_config: Provides the batch size and the discount.
        env: The training env, `run.env`.
        directory: The run directory, `run.directory`.
        reward_keys: The reward components to store, `run.reward_pipeline.component_keys`.
        minibatch: Transitions in a sample.
    """

    def __init__(
        self,
        config: ReplayConfig,
        run_config: RunConfig,
        env: BatchedEnv,
        directory: RunDirectory,
        reward_keys: Sequence[str],
        minibatch: int,
    ) -> None:
        if config.size < (batch_size := run_config.num_envs * run_config.rollout):
            raise InputError(f"--replay.size {config.size} is below one batch of {batch_size} steps; raise it")
        reward_keys = ["reward"] if config.mix_at_insertion else reward_keys
        make_storage = partial(FrameStorage, env, config.size, reward_keys, config.n_step, run_config.gamma)
        sampler_class = PrioritizedSampler if config.prioritized else None
        super().__init__(config, directory, env.device, minibatch, make_storage, sampler_class)
        self.config = config

    def extend(self, batch: TensorDictBase) -> None:
        """Add an `[env, time]` batch that continues the previous one."""
        self.buffer.extend(to_time_major(batch, *self.storage.input_keys))

    def update_priority(self, sample: TensorDictBase) -> None:
        """Set the priorities of `sample` from the squared `td_error` that `DQNLoss` wrote into it."""
        if self.config.prioritized:
            self.update_priorities(sample, sample["td_error"].sqrt())


@dataclass(frozen=True)
class SequenceConfig(BufferConfig):
    """The replay buffer of sequences."""

    alpha: float = 0.9
    """Sequences are sampled in proportion to their priority ** alpha, and weighted by probability ** -beta."""
    beta: float = 0.2
    length: int = 8
    """Steps of a sequence in the loss."""
    period: int = 8
    """Steps between the starts of an episode's sequences."""
    burn_in: int = 2
    """Steps before a sequence that update its stored recurrent state."""

    def check(self) -> None:
        super().check()
        check_range(1, 10_000, **{"replay.length": self.length})
        if not 0 <= self.burn_in <= self.period <= self.length or self.period < 1:
            raise InputError(
                f"--replay.period {self.period} must be at least 1, and from --replay.burn-in {self.burn_in} (0 or "
                f"more) to --replay.length {self.length}; change one"
            )


class SequenceReplay(ShardedReplayBuffer):
    """A prioritized replay buffer of sequences, for `SequenceQLoss`. `rewards` has one column per reward key.

    Args:
        config: The buffer's settings.
        run_config: Provides the batch size.
        env: The training env, `run.env`.
        directory: The run directory, `run.directory`.
        reward_keys: The reward components to store, `run.reward_pipeline.component_keys`.
        minibatch: Sequences in a sample.
        state_shape: Shape of one env's recurrent state.
    """

    def __init__(
        self,
        config: SequenceConfig,
        run_config: RunConfig,
        env: BatchedEnv,
        directory: RunDirectory,
        reward_keys: Sequence[str],
        minibatch: int,
        state_shape: Sequence[int],
    ) -> None:
        if config.size < (minimum := run_config.num_envs * (config.length + config.period + run_config.rollout)):
            raise InputError(f"--replay.size {config.size} cannot hold complete sequences; raise it to {minimum}")
        lengths = config.length, config.period, config.burn_in
        make_storage = partial(SequenceStorage, env, config.size, reward_keys, state_shape, *lengths)
        super().__init__(config, directory, env.device, minibatch, make_storage, PrioritizedSequenceSampler)

    @property
    def can_sample(self) -> bool:
        """Whether any sequence is complete."""
        return bool(self.buffer.sampler.sums.any())

    def extend(self, batch: TensorDictBase) -> None:
        """Add an `[env, time]` batch of an `Agent57Policy` that continues the previous one."""
        steps = batch.exclude(("next", "recurrent_state"))
        self.buffer.extend(to_time_major(steps, *self.storage.input_keys, "arm", "action_prob", "recurrent_state"))
