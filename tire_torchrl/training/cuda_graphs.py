"""The CUDA calls of graph capture."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from tire_torchrl.compat import isolate_cublas_workspaces

Result = TypeVar("Result")


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda"


def record_graph(function: Callable[[], Result], device: torch.device) -> tuple[Callable[[], None], Result]:
    """Record the kernels of `function` without running them. Return the call that runs them, and their outputs."""
    graph = torch.cuda.CUDAGraph()
    is_inference = torch.is_inference_mode_enabled()
    with (
        _suspend_garbage_collection(),  # Destroying another graph would invalidate the capture.
        isolate_cublas_workspaces(),
        torch.inference_mode(False),  # The generator's state must stay writable outside inference mode.
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"),
        torch.inference_mode(is_inference),
    ):
        result = function()
    return graph.replay, result


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def detect_synchronization(locations: list[str]) -> Iterator[None]:
    """Append to `locations` the source line of each operation that makes the host wait for the device."""
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for record in records:
        if str(record.message).startswith("called a synchronizing"):
            locations.append(f"{record.filename}:{record.lineno}")
        else:
            warnings.showwarning(record.message, record.category, record.filename, record.lineno)


def start_host_copy(tensors: Sequence[Tensor], device: torch.device) -> tuple[Callable[[], None], list[Tensor]]:
    """Start copying `tensors` to the CPU. Return the call that waits for the copies, and the copies."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    return torch.cuda.current_stream(device).record_event().synchronize, copies


def use_new_stream(device: torch.device) -> AbstractContextManager:
    """Return a context in which this thread's kernels run on the next of torch's 32 streams of `device`."""
    return torch.cuda.stream(torch.cuda.Stream(device))


def exchange_generator(generator: torch.Generator) -> torch.Generator:
    """Make the default generator of its device share the state of `generator`. Return one with the previous state."""
    with torch.cuda.device(generator.device):
        default_generator = torch.cuda.default_generators[torch.cuda.current_device()]
    previous = default_generator.graphsafe_get_state()
    default_generator.graphsafe_set_state(generator)
    return previous
