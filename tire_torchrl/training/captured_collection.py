"""Collect batches with a TorchRL collector whose operations are replayed as a CUDA graph."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector

from tire_torchrl.compat import get_collector_input, set_collector_input
from tire_torchrl.training.capture import CapturedFunction, HostCallQueue


def iterate_captured_batches(collector: Collector, host_calls: HostCallQueue) -> Iterator[TensorDictBase]:
    """Yield the batches of `collector`. One graph contains all steps of the env and the policy, and the postproc.

    Before each batch, every module that has the method gets `prepare_static_batch(step_count)`, for its host work.
    """
    batches = iter(collector)

    def collect_batch(policy_input: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        set_collector_input(collector, policy_input)
        return next(batches), get_collector_input(collector)

    modules = [collector.env, collector.policy, collector.postproc]
    collect = CapturedFunction("collection", collect_batch, modules, [], host_calls)
    preparing_modules = [
        module for module in collect.modules.modules() if hasattr(type(module), "prepare_static_batch")
    ]
    while not collect.is_rejected:
        with torch.inference_mode(False):
            for module in preparing_modules:
                module.prepare_static_batch(collector.frames_per_batch)  # type: ignore[operator]
        batch, next_input = collect(get_collector_input(collector))
        set_collector_input(collector, next_input)
        yield batch
    yield from batches
