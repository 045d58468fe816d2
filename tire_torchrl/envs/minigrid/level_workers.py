"""Background processes for level generation.

`multiprocessing` would either fork a process that has threads, or import the user's script and torch in each worker.
These workers are new interpreters that import only the modules of the function that they call.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

IDLE_TIMEOUT_SECONDS = 10.0


class WorkerPool:
    """Runs calls in up to `worker_count` processes, which start on demand, and exit when idle or with this process."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.has_failed = False
        self._requests: SimpleQueue[tuple[Future, bytes]] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._active_futures: set[Future] = set()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Queue a call. Its result is None if the worker fails.

        A queued call may never start, so wait for the result only if `Future.cancel` returns False.
        """
        future: Future = Future()
        self._active_futures.add(future)
        future.add_done_callback(self._active_futures.discard)
        self._requests.put((future, pickle.dumps((function, arguments))))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < min(self.worker_count, len(self._active_futures)):
            # A daemon thread, so that the program's exit does not wait for levels that it no longer needs.
            thread = threading.Thread(target=self._forward_requests, daemon=True)
            self._threads.append(thread)
            thread.start()
        return future

    def _forward_requests(self) -> None:
        try:
            with _start_worker() as process:
                assert process.stdin is not None and process.stdout is not None
                pickle.load(process.stdout)  # Until the worker is ready, callers can cancel and do the work.
                while True:
                    future, request = self._requests.get(timeout=IDLE_TIMEOUT_SECONDS)
                    if future.set_running_or_notify_cancel():
                        result = None
                        try:
                            process.stdin.write(request)
                            process.stdin.flush()
                            result = pickle.load(process.stdout)
                        finally:
                            future.set_result(result)
        except Empty:
            pass
        except (OSError, EOFError, pickle.UnpicklingError):
            self.has_failed = True


@cache
def get_worker_pool(worker_count: int, process_id: int) -> WorkerPool:
    """Return the pool that all envs of the process `process_id` share. A forked process cannot use its parent's."""
    return WorkerPool(worker_count)


def _start_worker() -> subprocess.Popen:
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=variables,
        start_new_session=True,  # Ctrl-C reaches only the parent, which may finish its batch.
    )


def _serve_requests() -> None:
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # MiniGrid's generators print.
        import minigrid  # noqa: F401

        result = None
        while True:
            pickle.dump(result, output)
            output.flush()
            function, arguments = pickle.load(sys.stdin.buffer)
            result = function(*arguments)


if __name__ == "__main__":
    _serve_requests()
