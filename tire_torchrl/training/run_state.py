"""Save the state of a run to checkpoints, and restore it."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch.optim import Optimizer
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import Collector

from tire_torchrl.compat import get_collector_input, set_collector_input
from tire_torchrl.config.run_config import RunConfig, find_changed_settings
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.errors import InputError
from tire_torchrl.evaluation.saved_agent import get_agent_spec
from tire_torchrl.replay.sharded_buffer import ShardedReplayBuffer
from tire_torchrl.storage.checkpoints import (
    AGENT_KEY,
    AGENT_SPEC_KEY,
    NEXT_INPUT_KEY,
    PROGRESS_KEY,
    SETTINGS_KEY,
    load_checkpoint,
    save_checkpoint,
)
from tire_torchrl.storage.optimizer_state import NamedOptimizerState
from tire_torchrl.storage.run_directory import RunDirectory
from tire_torchrl.training.workers import Workers


@dataclass
class Progress:
    """The counters and milestones of a run."""

    step: int = 0
    seconds: float = 0.0
    logged_step: int = 0
    solved_at_step: int | None = None
    half_human_at_step: int | None = None
    evaluation: dict[str, float] = field(default_factory=dict)  # the latest `evaluation/*` metrics
    frozen_step: int | None = None  # the step of the latest frozen evaluation
    frozen_metrics: dict[str, float | None] = field(default_factory=dict)
    evaluation_schedule: dict[str, Any] = field(default_factory=dict)  # the fields of an `EvaluationSchedule`


def get_next_input(collector: Collector | Workers) -> TensorDictBase:
    """Return the policy's input at the step after the latest batch. After an episode's end, it is the reset state.

    Args:
        collector: The result of `Run.make_collector`.

    Returns:
        A TensorDict of batch size `[env]`.
    """
    return collector.get_next_input() if isinstance(collector, Workers) else get_collector_input(collector)


class RunState:
    """Saves and restores a run's progress, env, random generators and `components`, which have a `state_dict()`."""

    def __init__(
        self,
        config: RunConfig,
        progress: Progress,
        env: BatchedEnv,
        collector: Collector | Workers,
        components: dict[str, Any],
    ) -> None:
        self.config = config
        self.progress = progress
        self.env = env
        self.collector = collector
        self.optimizers = {
            name: NamedOptimizerState(component, components)
            for name, component in components.items()
            if isinstance(component, Optimizer)
        }
        self.components = {"env": env, "random": GlobalRNGState(), **components, **self.optimizers}
        self.buffers = [component for component in components.values() if isinstance(component, ShardedReplayBuffer)]
        self._saved_time = time.perf_counter()

    def is_checkpoint_due(self) -> bool:
        is_interval_elapsed = time.perf_counter() - self._saved_time >= self.config.checkpoint_seconds
        return is_interval_elapsed or any(buffer.is_flush_due for buffer in self.buffers)

    def save(self, directory: RunDirectory) -> None:
        for buffer in self.buffers:
            buffer.flush()
        state = {name: component.state_dict() for name, component in self.components.items()}
        keeps_episodes = self.env.exact_resume and not self.config.has_workers
        state[NEXT_INPUT_KEY] = get_next_input(self.collector).to_dict() if keeps_episodes else None
        state |= {PROGRESS_KEY: vars(self.progress), SETTINGS_KEY: self.config.to_dict()}
        state[AGENT_SPEC_KEY] = get_agent_spec(self.components[AGENT_KEY])
        save_checkpoint(directory, self.progress.step, state)
        self._saved_time = time.perf_counter()

    def load(self, directory: RunDirectory) -> set[str]:
        """Restore the newest valid checkpoint, and return the names of the settings that have changed since."""
        parameter_names = {name: optimizer.parameter_names for name, optimizer in self.optimizers.items()}
        state = load_checkpoint(directory, parameter_names, rename_corrupt=True)
        if state is None:
            if (directory.path / "summary.json").exists():
                raise InputError(f"{directory.checkpoints} has lost its checkpoints; restore them, or start a new run")
            return set()  # The run was killed before its first checkpoint.
        changed = find_changed_settings(state[SETTINGS_KEY], self.config.to_dict())
        directory.check_mutable(changed)
        logged_step = state[PROGRESS_KEY]["logged_step"]
        if (last_step := max((row["step"] for row in directory.read_metrics()), default=0)) < logged_step:
            message = f"{directory.metrics} is truncated: it ends at step {last_step} of {logged_step}"
            print(f"warning: {message}", file=sys.stderr)
        saved_step = state[PROGRESS_KEY]["step"]
        if self.config.steps < min(saved_step, state[SETTINGS_KEY]["steps"]):
            raise InputError(f"--steps {self.config.steps} is below the {saved_step} already taken; give the new total")
        if self.env.device.type != "cuda":
            state["random"].pop("torch_cuda", None)
        for name, component in self.components.items():
            component.load_state_dict(state[name])
        vars(self.progress).update(state[PROGRESS_KEY])
        if state[NEXT_INPUT_KEY] is None or isinstance(self.collector, Workers):
            self._restart_episodes()
        else:
            next_input = TensorDict(state[NEXT_INPUT_KEY], self.env.batch_size, device=self.env.device)
            set_collector_input(self.collector, next_input)
        return changed

    def _restart_episodes(self) -> None:
        if not isinstance(self.collector, Workers):  # Workers reset their envs when they start.
            self.collector.reset()
        for component in (*self.collector.postproc.modules(), *self.components.values()):
            if hasattr(component, "end_episodes"):
                component.end_episodes()
