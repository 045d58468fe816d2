"""Every access to a private name of Python, torch, TensorDict, TorchRL or Ray. Check these first after an upgrade."""

import atexit
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torchrl.envs import EnvBase, Transform, check_env_specs
from torchrl.objectives import ClipPPOLoss


def get_tensor_version(tensor: Tensor) -> int:
    """Return the counter that each in-place write to `tensor` increments. Inference tensors have none."""
    return tensor._version


def set_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    """Replace a registered buffer. `Module.__setattr__` takes longer than most tensor operations."""
    module._buffers[name] = value


def get_buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which `module` stores its own buffers."""
    return module._buffers


@contextmanager
def isolate_cublas_workspaces() -> Iterator[None]:
    """Give the graph that is captured inside a workspace in its own memory pool, which no other graph uses or frees."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def make_unchecked_tensordict(
    entries: dict[str, Any], batch_size: torch.Size, device: torch.device | None = None
) -> TensorDict:
    """Build a TensorDict without validating the shapes and devices of `entries`, whose keys must not be nested."""
    return TensorDict._new_unsafe(entries, batch_size=batch_size, device=device)


def get_collector_input(collector: Any) -> TensorDictBase:
    """Return the TensorDict that a `Collector` passes to its policy at the next step."""
    return collector._carrier


def set_collector_input(collector: Any, tensordict: TensorDictBase) -> None:
    """Replace the TensorDict that a `Collector` passes to its policy at the next step."""
    collector._carrier = tensordict


def get_rollout_buffer(collector: Any) -> TensorDictBase:
    """Return the preallocated batch of a `Collector` with `use_buffers=True`."""
    return collector._final_rollout


def move_exploration_spec(exploration_module: Any, device: torch.device | str) -> None:
    """Move the read-only `spec` of an `EGreedyModule`, which `Module.to` does not move."""
    exploration_module._spec = exploration_module.spec.to(device)


def has_native_autoreset(env: EnvBase) -> bool:
    """Return whether `env` replaces the last observation of an episode with the first one of the next episode."""
    return vars(env).get("_torchrl_native_autoreset", False)


def get_detached_attributes(transform: Transform) -> dict[str, Any]:
    """Return the instance attributes of `transform` without its references to the env."""
    return {**vars(transform), "_container": None, "_parent": None}


def is_inside_spec_check() -> bool:
    """Return whether `check_env_specs` is on the call stack. It takes real steps and does not notify transforms."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not check_env_specs.__code__:
        frame = frame.f_back
    return frame is not None


def is_torchrl_worker() -> bool:
    """Return whether this process is a worker of a `ParallelEnv` or of a multi-process collector."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__module__", "").startswith("torchrl.")


def run_exit_handlers() -> None:
    """Call and unregister the `atexit` handlers, which `multiprocessing` skips in a forked process."""
    atexit._run_exitfuncs()


def restrict_ray_to_loopback() -> AbstractContextManager[Any]:
    """Return a context in which a local Ray instance binds to the loopback address only."""
    return mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


@contextmanager
def disable_ray_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting its API server, which queries cloud metadata addresses even with no dashboard."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


class AnalyticEntropyPPOLoss(ClipPPOLoss):
    """`ClipPPOLoss` with a public entropy method, and no check of its result, which would be read on the host."""

    def compute_entropy(self, distribution: Distribution) -> Tensor:
        raise NotImplementedError

    def _get_entropy(self, dist: Distribution, adv_shape: torch.Size) -> Tensor:
        return self.compute_entropy(dist).unsqueeze(-1)
