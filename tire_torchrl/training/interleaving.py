"""Interleave several runs in one process, so that one run's Python code executes while the others' graphs do.

Each run has a thread, and only one of these threads is active at a time. A switch replaces the global random
generators and the standard streams, so the runs do not affect each other.
"""

import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TextIO

import numpy as np
import torch
from torchrl.checkpoint import StopOnSignal

from tire_torchrl.training import cuda_graphs

_local = threading.local()


class Scheduler:
    """A lock that its threads acquire in the order of their requests."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._queue: deque[threading.Event] = deque()

    def acquire(self) -> None:
        is_first = threading.Event()
        with self._mutex:
            self._queue.append(is_first)
            self._queue[0].set()
        is_first.wait()

    def release(self) -> None:
        with self._mutex:
            self._queue.popleft()
            if self._queue:
                self._queue[0].set()


class _RunContext:
    """The process-wide state of one run."""

    def __init__(self, scheduler: Scheduler, log: TextIO, stop: StopOnSignal, device: torch.device) -> None:
        self.scheduler = scheduler
        self.stop = stop
        self.device = device
        self.streams = log, log
        self.generator_states = _get_generator_states()
        self.device_generator = torch.Generator(device)

    def activate(self) -> None:
        self.scheduler.acquire()
        self._exchange_state()

    def deactivate(self) -> None:
        self._exchange_state()
        self.scheduler.release()

    def _exchange_state(self) -> None:
        (sys.stdout, sys.stderr), self.streams = self.streams, (sys.stdout, sys.stderr)
        (torch_state, numpy_state, python_state), self.generator_states = self.generator_states, _get_generator_states()
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        self.device_generator = cuda_graphs.exchange_generator(self.device_generator)


def _get_generator_states() -> tuple:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


@contextmanager
def interleave(scheduler: Scheduler, log: TextIO, stop: StopOnSignal, device: torch.device) -> Iterator[None]:
    """Execute the body in turn with the other threads of `scheduler`, on a separate stream of `device`.

    Args:
        scheduler: Shared by the runs.
        log: Replaces stdout and stderr.
        stop: Replaces the signal handler of a `Run`, which only the main thread can install.
        device: The device of the run.
    """
    context = _local.context = _RunContext(scheduler, log, stop, device)
    context.activate()
    try:
        with cuda_graphs.use_new_stream(device):
            yield
    finally:
        context.deactivate()
        _local.context = None


def switch_runs() -> None:
    """Inside `interleave`, let each other run take one turn."""
    if (context := getattr(_local, "context", None)) is not None:
        context.deactivate()
        context.activate()


def watch_stop_requests() -> AbstractContextManager[StopOnSignal]:
    """Return a context whose value tells whether the run must save and stop."""
    context = getattr(_local, "context", None)
    return StopOnSignal() if context is None else nullcontext(context.stop)
