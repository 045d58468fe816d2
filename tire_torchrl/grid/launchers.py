"""Run `tire` commands and recipe files as subprocesses, locally or on Ray, and terminate them when the grid stops."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from tire_torchrl.errors import InputError
from tire_torchrl.grid.fork_server import fork_command

CommandHandle = tuple[Callable[[], int], Callable[[], None]]
"""A function that waits for a command's exit code, and one that terminates the command."""


class Launcher:
    """`run` may be called from several threads."""

    def __init__(self) -> None:
        self._stop_callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._stopped = False

    def start(self, command: list[str], log: Path, cpus: int, gpus: int) -> CommandHandle:
        raise NotImplementedError

    def run(self, command: list[str], log: Path, cpus: int, gpus: int) -> int:
        with self._lock:
            if self._stopped:
                raise InputError("the grid was stopped")
            wait, stop = self.start(command, log, cpus, gpus)
            self._stop_callbacks.append(stop)
        try:
            return wait()
        finally:
            with self._lock:
                self._stop_callbacks.remove(stop)  # canceling a task as it ends can abort Ray's driver

    @contextmanager
    def stop_on_exit(self) -> Iterator[None]:
        """On exit, also by SIGINT or SIGTERM, terminate the running commands and reject new ones."""
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            with self._lock:
                self._stopped = True
                for stop in self._stop_callbacks:
                    stop()


class LocalLauncher(Launcher):
    """Starts each command in a new process group, so that it receives only the launcher's signal, and saves."""

    def __init__(self, thread_count: int) -> None:
        super().__init__()
        self.thread_count = thread_count

    def start(self, command: list[str], log: Path, cpus: int, gpus: int) -> CommandHandle:
        if gpus:  # A new interpreter, since forking is unsafe once a library has initialized CUDA.
            variables = {"OMP_NUM_THREADS": str(self.thread_count)}
            process = _start_process(command, log, Path.cwd(), variables, process_group=0)
            return process.wait, process.terminate
        forked_process = fork_command(command, log, self.thread_count)
        return partial(self._wait_for_exit, forked_process), forked_process.terminate

    def _wait_for_exit(self, process: BaseProcess) -> int:
        connection.wait([process.sentinel])
        with self._lock:  # `Process.start` reads exit codes too, and the second reader would get 255.
            process.join()
        assert process.exitcode is not None
        return process.exitcode


class RayLauncher(Launcher):
    """Each command is a Ray task, on a node with the same working directory. Canceling it terminates the command."""

    def start(self, command: list[str], log: Path, cpus: int, gpus: int) -> CommandHandle:
        import ray

        if gpus > ray.cluster_resources().get("GPU", 0):
            raise InputError("the run is to train on a GPU, but the cluster has none; add --device cpu")
        task = (
            ray.remote(_run_to_completion)
            .options(num_cpus=cpus, num_gpus=gpus, max_retries=0)
            .remote(command, log, Path.cwd())
        )
        return partial(ray.get, task), partial(ray.cancel, task)


def _run_to_completion(command: list[str], log: Path, cwd: Path) -> int:
    with _start_process(command, log, cwd, {}) as process:
        try:
            return process.wait()
        finally:
            process.terminate()


def _start_process(
    command: list[str], log: Path, cwd: Path, env_variables: dict[str, str], process_group: int | None = None
) -> subprocess.Popen:
    program = [sys.executable] if command[0].endswith(".py") else [sys.executable, "-m", "tire_torchrl.cli"]
    env = {**os.environ, "TQDM_DISABLE": "1", **env_variables}
    with log.open("ab") as file:
        return subprocess.Popen(
            [*program, *command], stdout=file, stderr=file, cwd=cwd, env=env, process_group=process_group
        )
