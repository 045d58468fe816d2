"""Collect rollouts in other processes. The bonus and the episode statistics stay in the learner."""

import copy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import EnvBase

from tire_torchrl.agents.q_network import QAgent
from tire_torchrl.compat import get_collector_input, get_rollout_buffer, move_exploration_spec
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT, seed_everything
from tire_torchrl.envs.structure import map_leaves
from tire_torchrl.envs.tasks import find_tasks
from tire_torchrl.errors import InputError
from tire_torchrl.evaluation.saved_agent import Agent

Arrays = dict[str, Any]
Collected = tuple[TensorDictBase, tuple[Arrays, ...]]


class WorkerError(InputError):
    """A worker did not deliver its batch."""


class Workers:
    """Concatenates the batches of `config.workers` collectors, which split the envs equally, and calls `postproc`.

    Every batch has all envs in the same rows, so the bonus gets the same input as in one process. TorchRL's
    asynchronous collectors do not guarantee that, and drop a finished batch when a message is pending.

    Args:
        config: The run's settings.
        make_env: Takes `num_envs`, `seed` and `levels`.
        agent: The learner's policy. Workers use a copy on the CPU, which is updated for every batch.
        postproc: Runs in the learner, on the concatenated batch.
        asynchronous: Collect the next batch while the learner trains on the current one.
    """

    def __init__(
        self,
        config: RunConfig,
        make_env: Callable[..., BatchedEnv],
        agent: Agent,
        postproc: nn.Module,
        asynchronous: bool,
    ) -> None:
        if config.ray is None:
            _check_main_guard()
        self.config = config
        self.make_env = make_env
        self.agent = agent
        self.postproc = postproc
        self.asynchronous = asynchronous
        self.device = next(agent.parameters()).device
        self.collector: Any = None
        self.lag = 0  # agent steps trained on since the parameters that collected the latest batch
        self._executor = ThreadPoolExecutor(1)

    def start(self, step: int) -> None:
        """Start the workers, on seeds that differ from one another and from those of any other `step`."""
        config = self.config
        actor = copy.deepcopy(self.agent).cpu()
        specs = [task.spec for task in find_tasks(config.task)]
        if isinstance(actor, QAgent):
            move_exploration_spec(actor.exploration, "cpu")
        level_count = max(1, config.levels // config.workers)
        make_env = partial(self.make_env, num_envs=config.num_envs // config.workers, levels=level_count)
        seed_pairs = zip(
            self._derive_seeds(config.seed, step), self._derive_seeds(config.resolved_env_seed, step), strict=True
        )
        envs = [partial(_make_worker_env, make_env, specs, actor, *seeds) for seeds in seed_pairs]
        settings: dict[str, Any] = {
            "policy_factory": partial(copy.deepcopy, actor),
            "frames_per_batch": config.num_envs * config.rollout,
            "collector_class": WorkerCollector,
            "weight_sync_schemes": {},  # `_collect_batch` sends the parameters, to both kinds of worker.
        }
        with _wrap_worker_errors():
            if config.ray is None:
                self.collector = MultiSyncCollector(envs, use_buffers=True, **settings)
            else:
                # Both warnings concern TorchRL's weight synchronization, which is disabled.
                warnings.filterwarnings("ignore", "The policy is not an nn.Module|RayCollector iteration started")
                resources = {"num_cpus": 1}
                self.collector = RayCollector(envs, total_frames=2**62, sync=True, remote_configs=resources, **settings)
        self._batches = iter(self.collector)

    def _derive_seeds(self, seed: int, step: int) -> list[int]:
        seeds = np.random.SeedSequence([seed, step]).generate_state(self.config.workers)
        return (seeds % (TRAINING_SEED_LIMIT - self.config.num_envs)).tolist()

    def __iter__(self) -> Iterator[TensorDictBase]:
        pending = self._request_batch()
        while True:
            with _wrap_worker_errors(getattr(self.collector, "procs", ())):
                batch, self._next_inputs = pending.result()
            if self.asynchronous:
                pending = self._request_batch()
            if self.device.type == "cuda":
                batch = batch.pin_memory().to(self.device, non_blocking=True)
            yield self.postproc(batch)
            if self.asynchronous:
                self.lag = batch.numel()
            else:
                pending = self._request_batch()

    def _request_batch(self) -> Future[Collected]:
        return self._executor.submit(self._collect_batch, _to_arrays(self.agent.state_dict()))

    def _collect_batch(self, weights: Arrays) -> Collected:
        self.collector.map_fn("load_weights", [(weights,)] * self.config.workers)
        batch = next(self._batches)
        failures, next_inputs = zip(*self.collector.map_fn("get_status"), strict=True)
        for failure in filter(None, failures):
            raise RuntimeError(failure)
        return batch.exclude("collector").flatten(0, 1).to("cpu"), next_inputs

    def get_next_input(self) -> TensorDictBase:
        """Return the policy's input at the step after the latest batch."""
        batch_size = [self.config.num_envs // self.config.workers]
        return torch.cat([TensorDict(arrays, batch_size) for arrays in self._next_inputs]).to(self.device)

    def shutdown(self) -> None:
        if self.collector is not None:
            self.collector.shutdown(timeout=3)
        self._executor.shutdown()


class WorkerCollector(Collector):
    """The collector in a worker."""

    failure: str | None = None

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"use_buffers": True, "auto_register_policy_transforms": False})

    def rollout(self) -> TensorDictBase:
        """Record an exception for `get_status`, because a process that dies reports only its exit code."""
        try:
            return super().rollout()
        except Exception:
            self.failure = traceback.format_exc()
            return get_rollout_buffer(self)

    def get_status(self) -> tuple[str | None, Arrays]:
        """Return the recorded failure, if any, and the policy's next input."""
        return self.failure, _to_arrays(get_collector_input(self).select(*self.policy.in_keys).to_dict())

    def load_weights(self, weights: Arrays) -> None:
        tensors = {name: torch.tensor(value) for name, value in weights.items() if isinstance(value, np.ndarray)}
        self.policy.load_state_dict(weights | tensors)


def _to_arrays(state: dict[str, Any]) -> Arrays:
    """Copy tensors to arrays for sending. A pipe would create one shared memory file per tensor."""
    return map_leaves(lambda value: value.cpu().numpy().copy() if torch.is_tensor(value) else value, state)


def _check_main_guard() -> None:
    """A worker imports the main script. If that trains too, the worker dies and Python waits for it indefinitely."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "__main__.py")
    if script.name != "__main__.py" and not (script.is_file() and b"__name__" in script.read_bytes()):
        raise InputError(
            f'workers import {script}, so it must be a file that trains under `if __name__ == "__main__":`'
        )


def _make_worker_env(
    make_env: Callable[..., BatchedEnv], specs: list[EnvSpec], actor: Agent, seed: int, env_seed: int
) -> EnvBase:
    gymnasium.registry.update({spec.id: spec for spec in specs})  # the user's program may have registered them
    seed_everything(seed)
    return actor.add_env_transforms(make_env(seed=env_seed))


@contextmanager
def _wrap_worker_errors(processes: Sequence[BaseProcess] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of worker has its own error types, and a broken pipe has no message.
        if "Traceback" in str(error):  # the worker's, which TorchRL and Ray put into the message
            print(error, file=sys.stderr)
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        if processes and isinstance(error, ConnectionError | EOFError):  # TorchRL has not detected the exit yet.
            exited = wait([process.sentinel for process in processes], timeout=1)
            for index, process in enumerate(processes):
                if process.sentinel in exited:
                    process.join()
                    cause = f"worker {index} (exit code {process.exitcode})"
        raise WorkerError(f"a worker failed: {cause}") from error
