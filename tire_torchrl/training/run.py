"""One training run: the env, the bonus and the services around a recipe's loop."""

import dataclasses
import errno
import math
import re
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl import compile_with_warmup
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import Collector

from tire_torchrl.config import reward_expression
from tire_torchrl.config.reward_configs import RewardContext
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.envs.factory import (
    DEFAULT_LEVEL_COUNT,
    DEFAULT_LEVEL_REFRESH,
    check_info_keys,
    has_engine_rule,
    make_env,
)
from tire_torchrl.envs.seeds import seed_everything
from tire_torchrl.errors import InputError
from tire_torchrl.evaluation.saved_agent import Agent
from tire_torchrl.evaluation.video import make_render_env
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.storage.checkpoints import AGENT_KEY
from tire_torchrl.storage.run_directory import LOCK_FILE_NAME, RunDirectory
from tire_torchrl.storage.serialization import to_builtin
from tire_torchrl.training import cuda_graphs
from tire_torchrl.training.capture import CapturedFunction, HostCallQueue
from tire_torchrl.training.captured_collection import iterate_captured_batches
from tire_torchrl.training.frozen_evaluation import FrozenEvaluator
from tire_torchrl.training.interleaving import switch_runs, watch_stop_requests
from tire_torchrl.training.logger import Logger, check_wandb_project, generate_run_id, resolve_wandb_mode
from tire_torchrl.training.memory_estimate import check_run_fits
from tire_torchrl.training.process import Interrupted
from tire_torchrl.training.ray_cluster import connect_to_ray
from tire_torchrl.training.reporter import Reporter
from tire_torchrl.training.results import RunResults, compute_loss_means
from tire_torchrl.training.reward_pipeline import RewardPipeline, calibrate_bonus, plot_gates
from tire_torchrl.training.reward_trainer import IntrinsicRewardTrainer
from tire_torchrl.training.run_state import Progress, RunState
from tire_torchrl.training.workers import WorkerError, Workers
from tire_torchrl.transforms.episode_statistics import EpisodeStats

GATE_PLOT_NAME = "gate.png"

Function = TypeVar("Function", bound=Callable[..., Any])
Loss = Callable[[TensorDictBase], TensorDictBase]


class Run:
    """A context manager that builds the env and the bonus, and logs, saves and resumes a recipe's loop.

    A new run that fails before its first batch is complete leaves no files, so its `out` can be used again.

    Args:
        config: The run's settings.
        task_agnostic: Train on the bonus only, with no terminal states.

    Attributes:
        env: The batched training env.
        directory: The run directory, whose location is `directory.path`.
        stats: The `EpisodeStats` of the task reward.
        reward_pipeline: The `RewardPipeline`, after `make_collector`.

    Examples:
        >>> with Run(config) as run:  # doctest: +SKIP
        ...     agent = ActorCritic(run.env, config.network)
        ...     collector = run.make_collector(agent)
        ...     optimizer = torch.optim.Adam(agent.parameters())
        ...     for batch in run.iterate_batches(collector, agent, optimizer):
        ...         run.update_learning_rate(optimizer)
        ...         run.update_reward_model(batch)
        ...         update_policy(batch)
    """

    reward_pipeline: RewardPipeline

    def __init__(self, config: RunConfig, task_agnostic: bool = False) -> None:
        config = to_builtin(config)
        config.check()
        if config.has_annealing() and config.anneal_steps is None:  # Extending the run must not change a schedule.
            config = dataclasses.replace(config, anneal_steps=config.steps)
        self.config = config
        self.task_agnostic = task_agnostic
        self.directory = RunDirectory(Path(config.resume or config.out or _generate_run_path(config)))
        if config.resume is None:
            self.directory.check_unused()
        task = self.task = config.get_tasks()[0]
        if config.stop_at_success is not None:
            task.check_defines_success("--stop-at-success")
        if config.log_info:
            check_info_keys(task, config.log_info)
        seed_everything(config.seed)
        reward_names = reward_expression.get_reward_names(config.reward)
        rewards = [reward for name, reward in config.get_reward_configs().items() if name in reward_names]
        self._make_env = partial(
            make_env,
            config.task,
            panorama=task.descriptor.is_grid_world and any(reward.requires_panorama for reward in rewards),
            terminals=not task_agnostic,
            engine=config.engine_rules or not any(map(has_engine_rule, config.get_tasks())),
            level_refresh=config.level_refresh,
            info_keys=config.log_info,
            **config.env_options,
        )
        task_count = len(config.get_tasks())
        # One env per task provides the specs, since building all envs may take minutes.
        with closing(self._make_env(num_envs=task_count, seed=0, device=config.resolved_device)) as probe_env:
            check_run_fits(config, probe_env, self.directory.path)
        self.env = self._make_env(
            num_envs=config.num_envs, seed=config.resolved_env_seed, device=config.resolved_device, levels=config.levels
        )
        has_pool_flags = (config.levels, config.level_refresh) != (DEFAULT_LEVEL_COUNT, DEFAULT_LEVEL_REFRESH)
        if has_pool_flags and not self.env.exact_resume:
            flag = "--levels" if config.levels != DEFAULT_LEVEL_COUNT else "--level-refresh"
            raise InputError(f"{flag} has no effect on {config.task}, which has no level pool; leave it out")
        if config.video_every:
            make_render_env(task).close()
        # A task-agnostic episode continues after the goal, so only its return shows success.
        success = "reward" if task_agnostic and task.success == "goal" else task.success
        keys, window = self.env.counted_keys, task.descriptor.episode_window_size
        kind = config.network.observation_kind
        self.stats = EpisodeStats(keys, success, window, observation_kind=kind, success_key=self.env.success_key)
        if not self.directory.list_checkpoints():  # A checkpoint contains the calibration.
            self.stats.calibrate_coverage(
                self.env.observation_spec, lambda env_count: self._make_env(num_envs=max(env_count, task_count), seed=0)
            )
        self.progress = Progress()
        self.results = RunResults(config, task, self.stats, self.progress)
        self._wandb_mode = resolve_wandb_mode(config.wandb)
        if self._wandb_mode != "disabled":
            check_wandb_project(config.wandb_project)
        self._is_new_run = False
        self._metrics: dict[str, float] = {}
        self._reward_trainer: IntrinsicRewardTrainer | None = None
        self._update_reward_model: Callable[[TensorDictBase], None] | None = None
        self._is_capturing = config.capture and not config.compile and cuda_graphs.is_supported(self.env.device)
        self._host_calls = HostCallQueue(self.env.device)
        self._current_batch: TensorDictBase | None = None
        self._exit_stack = ExitStack()
        self._exit_stack.callback(self.env.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = error.filename or str(self.directory.path)  # A failed write names no file.
        if error is not None:
            self._exit_stack.__exit__(type(error), error, traceback)
            return
        with self._exit_stack:
            if self._current_batch is not None:  # The recipe left its loop with `break`.
                self._finish_batch(self._current_batch, is_last_batch=True)
                self._save_checkpoint()

    @property
    def step(self) -> int:
        """The number of agent steps before the current batch, summed over envs."""
        return self.progress.step

    def make_collector(self, agent: Agent, asynchronous: bool = False) -> Collector | Workers:
        """Build the bonus, and a collector that applies `stats` and then `reward_pipeline` to each batch.

        Args:
            agent: The policy.
            asynchronous: Whether workers collect the next batch while the recipe trains on the current one.

        Returns:
            The collector for `iterate_batches`.
        """
        config = self.config
        context = RewardContext(self.env, agent.encoder, config.seed, paper=config.preset == "paper")
        pipeline = RewardPipeline(config, context, self.stats, task_weight=0 if self.task_agnostic else 1)
        self.reward_pipeline = pipeline.to(self.env.device)
        if not self.directory.list_checkpoints():  # A checkpoint contains the calibration.
            calibrate_bonus(config, pipeline.bonus, self.env)
        if pipeline.bonus is not None and pipeline.bonus.trainable_weights() and not config.freeze_bonus:
            trainer = self._reward_trainer = IntrinsicRewardTrainer(pipeline.bonus, config)

            def train_bonus(batch: TensorDictBase) -> None:
                self.log(trainer.update(batch))

            self._update_reward_model = self.capture(train_bonus, pipeline.bonus, trainer.optimizer)
        postproc = nn.Sequential(self.stats, pipeline)
        if config.has_workers:
            if config.ray is not None:
                self._exit_stack.enter_context(connect_to_ray(config.ray, config.workers))
            workers = Workers(config, self._make_env, agent, postproc, asynchronous)
            self._exit_stack.callback(workers.shutdown)
            return workers
        return Collector(
            agent.add_env_transforms(self.env),
            agent,
            frames_per_batch=config.num_envs * config.rollout,
            postproc=postproc,
            device=self.env.device,
            track_traj_ids=False,
            use_buffers=False,
            no_cuda_sync=True,  # The env and the policy share one stream.
            return_same_td=True,  # `_collect_batches` makes the copy.
            auto_register_policy_transforms=False,
            compile_policy=self._get_compile_options() if config.compile else False,
        )

    def capture(self, function: Function, *components: nn.Module | torch.optim.Optimizer) -> Function:
        """Return `function`, replayed as a CUDA graph if `config.capture` applies.

        After the first few calls, its Python code no longer runs. A value that changes between batches must therefore
        be in its arguments, or in a tensor that is updated in place. `log` and `log_losses` work inside it.

        Args:
            function: Its arguments are TensorDicts of constant shapes.
            *components: The modules that it changes, and the fused optimizers that it steps.
        """
        if not self._is_capturing:
            return function
        modules = [component for component in components if isinstance(component, nn.Module)]
        optimizers = [component for component in components if not isinstance(component, nn.Module)]
        return cast(Function, CapturedFunction(function.__name__, function, modules, optimizers, self._host_calls))

    def compile_loss(self, loss: Loss) -> Loss:
        """Return `loss`, compiled if `config.compile` is set."""
        if not self.config.compile:
            return loss
        compiled_loss = compile_with_warmup(loss, **self._get_compile_options())

        def compute_loss(batch: TensorDictBase) -> TensorDictBase:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled_loss(batch).clone()  # A CUDA graph overwrites its previous outputs.

        return compute_loss

    def _get_compile_options(self) -> dict[str, Any]:
        uses_graphs = self.env.device.type == "cuda" and not self.config.network.recurrent  # An LSTM breaks the graph.
        return {"mode": "reduce-overhead" if uses_graphs else "default"}

    def iterate_batches(
        self, collector: Collector | Workers, agent: nn.Module, optimizer: torch.optim.Optimizer, **components: Any
    ) -> Iterator[TensorDictBase]:
        """Start or resume the run, and yield batches until it is finished. It is saved at the end, or after a `break`.

        Args:
            collector: The result of `make_collector`.
            agent: The policy, which `tire evaluate` loads.
            optimizer: The optimizer of `agent`.
            **components: Other objects with `state_dict()` and `load_state_dict()` to include in checkpoints.

        Returns:
            An iterator over `[env, time]` batches, whose `("next", "reward")` is the output of `reward_pipeline`.
        """
        components = {AGENT_KEY: agent, "optimizer": optimizer, **components}
        components |= {"stats": self.stats, "shaping": self.reward_pipeline}
        if self._reward_trainer is not None:
            components["bonus_optimizer"] = self._reward_trainer.optimizer
            if self._reward_trainer.window is not None:
                components["bonus_window"] = self._reward_trainer.window
        stop = self._exit_stack.enter_context(watch_stop_requests())
        self._start(RunState(self.config, self.progress, self.env, collector, components), agent)
        for batch in self._collect_batches(collector, stop):
            self._current_batch = batch
            yield batch
            self._finish_batch(batch)
            if self._state.is_checkpoint_due():
                self._save_checkpoint()
        self._save_checkpoint()
        self._reporter.bar.close()
        if not self.results.is_finished():
            print(f"stopped at step {self.step}; continue with --resume {self.directory.path}", file=sys.stderr)
            raise Interrupted(signal.Signals[stop.signal_name])

    def update_learning_rate(self, optimizer: torch.optim.Optimizer) -> None:
        """Set the learning rate of `optimizer` to the value of the config's schedule at `step`, and log it."""
        learning_rate = self.config.make_schedule(self.config.learning_rate, self.config.final_learning_rate)(self.step)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        self.log({"learning_rate": learning_rate})

    def update_reward_model(self, batch: TensorDictBase) -> None:
        """Train the networks of the bonus, if it has any, on `batch`, and log their losses."""
        if self._update_reward_model is not None:
            self._update_reward_model(batch)

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Add `metrics` to the row of the current batch. A value that is not finite raises before it can be saved."""
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                call_on_host(partial(self._record_metric, name), value)
            else:
                call_on_host(partial(self._record_metric, name, value))

    def _record_metric(self, name: str, value: Tensor | float) -> None:
        self._metrics[name] = float(value)
        if not math.isfinite(self._metrics[name]):
            raise InputError(
                f"{name} is {float(value)} after step {self.step}, so training diverged; lower --learning-rate or "
                f"--weight, or check the env's rewards. No checkpoint contains this update"
            )

    def log_losses(self, history: Sequence[TensorDictBase]) -> None:
        """Log the means of `history`, the outputs of a TorchRL loss for the current batch."""
        if history:
            self.log(compute_loss_means(history))

    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        return self.results.summary()

    def _start(self, state: RunState, agent: nn.Module) -> None:
        self._state = state
        self._exit_stack.push(partial(self._remove_failed_start, self.directory.path.exists()))
        self._exit_stack.enter_context(self.directory.lock())
        if self.config.resume is None:
            self.directory.check_unused()
            self._is_new_run = True
            run_id = generate_run_id()
            plot_gates(self.config, self.reward_pipeline.bonus, self.directory.path / GATE_PLOT_NAME)
        else:
            run_id = self.directory.load_header()["id"]
            self._resume()
        self.directory.save_config(self.config, run_id)
        logger = Logger(self.directory, self.config, run_id, self._wandb_mode, self.step)
        self._exit_stack.push(lambda error_type, *_: logger.close(failed=error_type is not None))
        print(f"run directory: {self.directory.path}", file=sys.stderr)
        evaluator = FrozenEvaluator(self.results, agent, self.env, self._make_env)
        self._exit_stack.callback(evaluator.close)
        self._reporter = Reporter(self.results, logger, agent, self.reward_pipeline, evaluator)
        self._exit_stack.enter_context(self._reporter.bar)

    def _remove_failed_start(self, keep_directory: bool, error_type: type | None, *_: Any) -> None:
        if error_type is None or not self._is_new_run or self.step > 0 or self.directory.list_checkpoints():
            return
        shutil.rmtree(self.directory.path / "wandb", ignore_errors=True)
        for name in (self.directory.config.name, self.directory.metrics.name, GATE_PLOT_NAME, LOCK_FILE_NAME):
            (self.directory.path / name).unlink(missing_ok=True)
        if not keep_directory:
            with suppress(OSError):
                self.directory.path.rmdir()

    def _resume(self) -> None:
        if "stop_at_success" in self._state.load(self.directory):
            self.results.recompute_solved_step(self.directory.read_metrics())

    def _collect_batches(self, collector: Collector | Workers, stop: StopOnSignal) -> Iterator[TensorDictBase]:
        try:
            if isinstance(collector, Workers) and not self.results.is_finished():
                collector.start(self.step)
            self._start_time = time.perf_counter() - self.progress.seconds  # excludes the workers' startup
            batches = self._iterate_collector(collector)
            while not (self.results.is_finished() or stop.requested):
                with torch.inference_mode():  # faster than `no_grad`
                    batch = next(batches)
                self._metrics = {"policy/lag": collector.lag} if isinstance(collector, Workers) else {}
                yield batch.clone()  # Autograd rejects inference tensors.
        except WorkerError as error:
            if not stop.requested:  # A terminal's Ctrl-C also ends the workers.
                if self.step == 0:
                    raise
                self._save_checkpoint()
                raise WorkerError(f"{error}; step {self.step} is saved, for --resume {self.directory.path}") from error

    def _iterate_collector(self, collector: Collector | Workers) -> Iterator[TensorDictBase]:
        if not self._is_capturing:
            return iter(collector)
        if isinstance(collector, Collector) and self.env.resets_without_host_sync:
            return iterate_captured_batches(collector, self._host_calls)
        print("collection runs without a CUDA graph, because the envs step or reset on the CPU", file=sys.stderr)
        return iter(collector)

    def _finish_batch(self, batch: TensorDictBase, is_last_batch: bool = False) -> None:
        self._current_batch = None
        switch_runs()  # The device is busy with this batch.
        self._host_calls.flush()
        self.progress.step += batch.numel()
        self.progress.seconds = time.perf_counter() - self._start_time
        self._reporter.report_batch(batch, self._metrics, is_last_batch)
        self._start_time = time.perf_counter() - self.progress.seconds  # excludes `evaluate_every` and videos

    def _save_checkpoint(self) -> None:
        parameters = self._state.components[AGENT_KEY].parameters()
        self.log({"the sum of the parameters": sum(parameter.detach().sum() for parameter in parameters)})
        self._state.save(self.directory)
        self._reporter.logger.summarize(self.summary())


def _generate_run_path(config: RunConfig) -> Path:
    name = f"{config.recipe}-{config.task[:80]}-{config.reward}-seed{config.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Path("runs") / re.sub(r"[^\w.-]", "_", f"{name}-{secrets.token_hex(2)}")
