"""Replay a function of TensorDicts as a CUDA graph, so that its Python code runs only in the first calls."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from tire_torchrl.compat import get_buffer_dict
from tire_torchrl.static_shapes import HostCall, static_shapes
from tire_torchrl.training import cuda_graphs
from tire_torchrl.training.operation_trace import OperationTrace

MAX_TRACE_COUNT = 6


class HostCallQueue:
    """Delays the host calls of captured functions until `flush`, so that they run while the device is busy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pending: list[tuple[Sequence[HostCall], Callable[[], None], list[Tensor]]] = []

    def append(self, calls: Sequence[HostCall]) -> None:
        tensors = [tensor for call in calls for tensor in call.tensors]
        self._pending.append((calls, *cuda_graphs.start_host_copy(tensors, self.device)))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for calls, wait_for_copies, copies in pending:
            wait_for_copies()
            remaining = iter(copies)
            for call in calls:
                call.function(*islice(remaining, len(call.tensors)))


class _Slot(NamedTuple):
    """The location of a module's buffer or attribute."""

    namespace: dict[str, Any]
    name: str

    def get_value(self) -> Any:
        return self.namespace.get(self.name)  # A lazy module deletes attributes in its first call.


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[TensorDictBase]
    state: list[Tensor]
    output: Any
    host_calls: list[HostCall]


class CapturedFunction:
    """Calls `function` with static shapes, and replays its graph once two consecutive calls had the same operations.

    If they never do, or if they read a value on the host, it says so and calls `function` as it is from then on. The
    result of a replay is overwritten by the next one.

    Args:
        name: Names `function` in that message.
        function: It may update the tensors of `modules` in place, or replace them.
        modules: The modules whose state `function` reads or changes.
        optimizers: The fused optimizers that `function` steps. Their learning rates may change between calls.
        host_calls: Receives the calls that `function` passes to `call_on_host`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        host_calls: HostCallQueue,
    ) -> None:
        self.name = name
        self.function = function
        self.modules = nn.ModuleList(modules)
        self.optimizers = optimizers
        self.host_calls = host_calls
        self.device = host_calls.device
        self.is_rejected = False
        self._is_verified = False
        self._traces: list[list[tuple[str, str]]] = []
        self._slots: list[_Slot] = []
        self._replaced_slots: list[_Slot] = []
        self._learning_rates = [torch.zeros((), device=self.device) for _ in self._list_parameter_groups()]
        self._graph: _Graph | None = None

    def __call__(self, *inputs: TensorDictBase) -> Any:
        if self.is_rejected:
            return self.function(*inputs)
        for tensor, group in zip(self._learning_rates, self._list_parameter_groups(), strict=True):
            tensor.fill_(group["lr"])
        if not self._is_verified:
            return self._trace(inputs)
        if self._graph is None or not self._restore_state(self._graph.state):
            self._graph = self._record(inputs)
        for static_input, value in zip(self._graph.inputs, inputs, strict=True):
            static_input.update_(value)
        self._graph.replay()
        self.host_calls.append(self._graph.host_calls)
        return self._graph.output

    def _list_parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @contextmanager
    def _enter_static_mode(self) -> Iterator[list[HostCall]]:
        groups = self._list_parameter_groups()
        settings = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            group.update(lr=learning_rate, capturable=True)
        try:
            with static_shapes() as host_calls:
                yield host_calls
        finally:
            for group, setting in zip(groups, settings, strict=True):
                group.update(setting)

    def _trace(self, inputs: Sequence[TensorDictBase]) -> Any:
        """Call `function`, and decide from its operations whether it can be captured."""
        namespaces = [each for module in self.modules.modules() for each in (vars(module), get_buffer_dict(module))]
        before = [(_Slot(namespace, name), value) for namespace in namespaces for name, value in namespace.items()]
        host_reads: list[str] = []
        trace = OperationTrace(self.device)
        with self._enter_static_mode() as host_calls, cuda_graphs.detect_synchronization(host_reads), trace:
            output = self.function(*inputs)
        self.host_calls.append(host_calls)
        tensors = [(slot, value) for slot, value in before if isinstance(value, Tensor)]
        self._replaced_slots = [slot for slot, value in tensors if slot.get_value() is not value]
        self._slots = [slot for slot, value in tensors if slot.get_value() is not value or id(value) in trace.inputs]
        obstacles = [f"it reads a tensor on the host, at {location}" for location in host_reads]
        obstacles += [f"{operation} uses a tensor on the CPU" for operation in trace.transfers]
        for slot, value in before:
            if _has_changed(value, slot.get_value()):
                obstacles.append(f"it changes the Python value or the shape of the attribute {slot.name!r}")
        pairs = zip_longest(trace.operations, self._traces[-1] if self._traces else [])
        if differing := next((current or previous for current, previous in pairs if current != previous), None):
            obstacles.append(f"its operations differ between batches, from {differing[0]} on")
        self._traces.append(trace.operations)
        self._is_verified = not obstacles
        if obstacles and len(self._traces) == MAX_TRACE_COUNT:
            self.is_rejected = True
            print(f"{self.name} runs without a CUDA graph, because {obstacles[0]}", file=sys.stderr)
        return output

    def _record(self, inputs: Sequence[TensorDictBase]) -> _Graph:
        self._graph = None  # frees its memory
        with torch.inference_mode(False):
            static_inputs = [value.clone() for value in inputs]
            for slot in self._replaced_slots:  # The graph overwrites these, so they must not be views of other data.
                slot.namespace[slot.name] = slot.get_value().clone(memory_format=torch.contiguous_format)
        state = [slot.get_value() for slot in self._slots]

        def run_in_place() -> Any:
            output = self.function(*(value.copy() for value in static_inputs))
            self._restore_state(state)
            return output

        with self._enter_static_mode() as host_calls:
            replay, output = cuda_graphs.record_graph(run_in_place, self.device)
        return _Graph(replay, static_inputs, state, output, host_calls)

    def _restore_state(self, state: Sequence[Tensor]) -> bool:
        """Move the value of each replaced tensor back into its tensor of `state`, unless a shape has changed."""
        pairs = [
            (slot, tensor) for slot, tensor in zip(self._slots, state, strict=True) if slot.get_value() is not tensor
        ]
        if any(_has_changed(tensor, slot.get_value()) for slot, tensor in pairs):
            return False
        with torch.no_grad():
            values = [slot.get_value().clone() for slot, _ in pairs]  # A value may be a view of another's tensor.
            for (slot, tensor), value in zip(pairs, values, strict=True):
                slot.namespace[slot.name] = tensor.copy_(value)
        return True


def _has_changed(before: Any, after: Any) -> bool:
    """Whether a graph could not reproduce this change of an attribute."""
    if isinstance(before, Tensor):
        return before is not after and not (
            isinstance(after, Tensor) and (before.shape, before.dtype) == (after.shape, after.dtype)
        )
    return isinstance(before, int | float) and before != after
