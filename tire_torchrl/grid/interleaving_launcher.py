"""Run a grid's `tire` commands in its own process, where their CUDA graphs execute concurrently."""

import signal
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torchrl.checkpoint import StopOnSignal

from tire_torchrl.grid.launchers import CommandHandle, Launcher
from tire_torchrl.training.interleaving import Scheduler, interleave


class InterleavingLauncher(Launcher):
    """Each command runs in the thread that waits for it, on its own stream of `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._scheduler = Scheduler()

    def start(self, command: list[str], log: Path, cpus: int, gpus: int) -> CommandHandle:
        stop = StopOnSignal()
        return partial(self._run_command, command, log, stop), partial(stop, signal.SIGTERM, None)

    def _run_command(self, command: list[str], log: Path, stop: StopOnSignal) -> int:
        with log.open("a", buffering=1) as file, interleave(self._scheduler, file, stop, self.device):
            try:
                import_module("tire_torchrl.cli").main(command)
            except SystemExit as exit_request:
                return int(exit_request.code or 0)
            except Exception:
                traceback.print_exc()
                return 1
        return 0
