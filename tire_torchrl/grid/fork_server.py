"""Run commands in processes that are forked from a server, which has imported torch and TorchRL once.

This module does not import torch, so that the server can load while the grid's own process does.
"""

import multiprocessing
import os
import sys
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from unittest import mock

SERVER_VARIABLES = {
    "OMP_NUM_THREADS": "1",  # OpenMP deadlocks in a forked process if its parent had started threads.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The default check breaks CUDA in forked processes.
    "TQDM_DISABLE": "1",  # read at import
}


def start_fork_server() -> None:
    """Start the server unless it is running, without waiting for it. It exits after this process and its commands."""
    forkserver.set_forkserver_preload(["tire_torchrl.grid.preload"])
    with mock.patch.dict(os.environ, SERVER_VARIABLES):
        forkserver.ensure_running()


def fork_command(command: list[str], log: Path, thread_count: int) -> BaseProcess:
    """Start a `tire` command or a recipe file in a new process group, and append its output to `log`."""
    start_fork_server()
    log.touch()  # The process may fail before it opens the file.
    variables = {**os.environ, **SERVER_VARIABLES, "OMP_NUM_THREADS": str(thread_count)}
    arguments = (command, log, variables, multiprocessing.get_start_method())
    process = multiprocessing.get_context("forkserver").Process(target=_run_command, args=arguments)
    process.start()
    return process


def _run_command(command: list[str], log: Path, variables: dict[str, str], start_method: str) -> None:
    import torch

    from tire_torchrl.compat import run_exit_handlers

    os.setpgid(0, 0)
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    multiprocessing.set_start_method(start_method, force=True)  # for the run's workers
    module = ModuleType("__main__")
    try:
        if command[0].endswith(".py"):
            sys.argv = command
            sys.modules["__main__"] = module
            module.__file__ = str(Path(command[0]).absolute())
            exec(compile(Path(module.__file__).read_bytes(), module.__file__, "exec"), vars(module))
        else:
            sys.argv = ["tire", *command]
            import_module("tire_torchrl.cli").main()
    finally:  # `multiprocessing` exits without finalizing the interpreter.
        run_exit_handlers()
        vars(module).clear()  # closes the files that a recipe left open
