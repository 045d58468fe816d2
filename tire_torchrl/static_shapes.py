"""A mode in which no shape depends on data and no value is read on the host, so that a CUDA graph can be captured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class HostCall(NamedTuple):
    """A call that reads the values of `tensors`, and so cannot be part of a graph."""

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]


_host_call_stack: list[list[HostCall]] = []


@contextmanager
def static_shapes() -> Iterator[list[HostCall]]:
    """Enter the mode. The caller must make the calls that `call_on_host` appends to the returned list."""
    _host_call_stack.append([])
    try:
        yield _host_call_stack[-1]
    finally:
        _host_call_stack.pop()


def has_static_shapes() -> bool:
    return bool(_host_call_stack)


def allows_dynamic_shapes(tensor: Tensor) -> bool:
    """Whether a shape may depend on the values of `tensor` without synchronizing a GPU or breaking a graph."""
    return tensor.is_cpu and not (has_static_shapes() or torch.compiler.is_compiling())


def call_on_host(function: Callable[..., Any], *tensors: Tensor) -> None:
    """Call `function(*tensors)` now, or with static shapes, after each run of the graph and on CPU copies."""
    if _host_call_stack:
        _host_call_stack[-1].append(HostCall(function, tuple(tensor.detach().clone() for tensor in tensors)))
    else:
        function(*tensors)


def find_candidates(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and columns where the matrix `mask` is true, or with static shapes, all of them."""
    if not _host_call_stack:
        rows, columns = mask.nonzero(as_tuple=True)
        return rows, columns
    index = torch.arange(mask.numel(), device=mask.device)
    return index // mask.shape[1], index % mask.shape[1]
