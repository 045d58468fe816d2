"""CUDA graphs simulated on a CPU: a replay repeats the recorded operations on the same tensors."""

from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tire_torchrl.envs.minigrid.engine import MiniGridEngine
from tire_torchrl.training import cuda_graphs

aten = torch.ops.aten
TRANSFERS = {aten.lift_fresh, aten.is_nonzero, aten.nonzero_numpy, aten.item}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def would_synchronize(operation, args):
    """Whether `operation` would read a value on the host, size its result by data, or copy from the host."""
    if operation.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in list_tensors(args[1]))
    if operation.overloadpacket is aten.one_hot:
        return len(args) == 1
    is_tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return bool(is_tagged) or operation.overloadpacket in TRANSFERS


class SynchronizationDetector(TorchDispatchMode):
    def __init__(self, locations):
        super().__init__()
        self.locations = locations

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if would_synchronize(operation, args):
            self.locations.append(str(operation))
        return operation(*args, **(kwargs or {}))


class ConversionDetector(TorchFunctionMode):
    """On a CPU, these conversions do not reach the dispatcher."""

    def __init__(self, locations):
        super().__init__()
        self.locations = locations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.locations.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for index, argument in enumerate(operation._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                targets = list_tensors(args[index] if index < len(args) else kwargs.get(argument.name))
                self.overwritten += [(target, target.clone()) for target in targets]
        result = operation(*args, **kwargs)
        if operation.namespace == "aten" and torch.Tag.inplace_view not in operation.tags:
            inputs = {tensor.untyped_storage().data_ptr() for tensor in list_tensors((args, kwargs))}
            is_new = [tensor.untyped_storage().data_ptr() not in inputs for tensor in list_tensors(result)]
            # Aliases keep the shapes that the tensors have now.
            frozen_args, frozen_kwargs, outputs = torch.utils._pytree.tree_map_only(
                torch.Tensor, aten.alias, (args, kwargs, list_tensors(result))
            )
            self.calls.append((operation, frozen_args, frozen_kwargs, outputs, is_new))
        return result

    @torch.inference_mode()
    def undo(self):
        for target, value in reversed(self.overwritten):
            target.copy_(value)

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, outputs, is_new in self.calls:
            results = list_tensors(operation(*args, **kwargs))
            for output, result, must_copy in zip(outputs, results, is_new, strict=True):
                if must_copy:
                    output.copy_(result)


@contextmanager
def detect_synchronization(locations):
    with ConversionDetector(locations), SynchronizationDetector(locations):
        yield


def simulate_graphs(monkeypatch):
    """Make runs on a CPU capture graphs. Return the list of their recorders."""
    recorders = []

    def record_graph(function, device):
        locations = []
        with torch.random.fork_rng([]), detect_synchronization(locations), Recorder() as recorder:
            result = function()
        assert not locations
        recorder.undo()
        recorders.append(recorder)
        return recorder.replay, result

    def initialize_engine(engine, *args, initialize=MiniGridEngine.__init__, **kwargs):
        initialize(engine, *args, **kwargs)
        engine.resets_without_host_sync = True

    monkeypatch.setattr(MiniGridEngine, "__init__", initialize_engine)
    monkeypatch.setattr(cuda_graphs, "is_supported", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "record_graph", record_graph)
    monkeypatch.setattr(cuda_graphs, "detect_synchronization", detect_synchronization)
    monkeypatch.setattr(cuda_graphs, "start_host_copy", lambda tensors, _: (int, [each.clone() for each in tensors]))
    monkeypatch.setattr(cuda_graphs, "use_new_stream", nullcontext)
    monkeypatch.setattr(cuda_graphs, "exchange_generator", lambda generator: generator)
    return recorders
