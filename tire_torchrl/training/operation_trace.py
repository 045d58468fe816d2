"""Trace the tensor operations of a call, to decide whether a graph of them could replace it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tire_torchrl.compat import TorchDispatchMode, tree_leaves


class OperationTrace(TorchDispatchMode):
    """Records each operation with its shapes and Python arguments, which a graph would fix.

    Attributes:
        operations: One comparable entry per operation.
        inputs: The tensors that the operations received, by `id`.
        transfers: The operations with data on another device than `device`, which a graph would not transfer again.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type
        self.operations: list[tuple[str, str]] = []
        self.inputs: set[int] = set()
        self.transfers: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        arguments = tree_leaves((args, kwargs))
        if operation.namespace != "aten" or any(map(is_lazy, arguments)):  # An uninitialized tensor has no shape.
            return result
        self.inputs.update(id(argument) for argument in arguments if isinstance(argument, Tensor))
        self.operations.append((str(operation), repr([self._describe(argument) for argument in arguments])))
        tensors = [value for value in (*arguments, *tree_leaves(result)) if isinstance(value, Tensor)]
        if any(tensor.ndim and tensor.numel() and tensor.device.type != self.device_type for tensor in tensors):
            self.transfers.append(str(operation))
        return result

    def _describe(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument.device if isinstance(argument, torch.Generator) else argument
        is_host_scalar = argument.ndim == 0 and argument.device.type != self.device_type
        return argument.item() if is_host_scalar else (argument.shape, argument.dtype)
