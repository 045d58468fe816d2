"""Levels from Farama's generators, and a pool that amortizes the cost of generating them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from minigrid import envs
from minigrid.minigrid_env import MiniGridEnv
from torch import Tensor, nn

from tire_torchrl.envs.minigrid.cells import VIEW_SIZE, WALL
from tire_torchrl.envs.minigrid.level_encoder import AGENT_FIELD_COUNT as AGENT_FIELD_COUNT
from tire_torchrl.envs.minigrid.level_encoder import MARGIN as MARGIN
from tire_torchrl.envs.minigrid.level_encoder import TARGET_ATTRIBUTES, LevelEncoder
from tire_torchrl.envs.minigrid.level_stream import LevelStream
from tire_torchrl.envs.minigrid.rules import find_rule
from tire_torchrl.envs.seeds import derive_level_seed
from tire_torchrl.envs.tasks import Task


def is_engine_supported(tasks: Sequence[Task], farama_envs: Sequence[MiniGridEnv], terminals: bool = True) -> bool:
    """Whether the engine is exact for these tasks. A custom subclass or wrapper may have other rules."""
    rule = find_rule(farama_envs[0])
    return all(
        find_rule(env) is rule
        and (_is_table_sufficient(env) if rule is None else terminals or not rule.requires_terminals)
        and env.agent_view_size == VIEW_SIZE
        and getattr(env, "obj_type", "ball") == "ball"
        and task.spec.max_episode_steps is None
        and not (task.spec.additional_wrappers or task.has_factory)
        and (len(tasks) == 1 or not isinstance(env, envs.DynamicObstaclesEnv))
        for task, env in zip(tasks, farama_envs, strict=True)
    )


def _is_table_sufficient(env: MiniGridEnv) -> bool:
    module = type(env).__module__
    return module.rpartition(".")[0] == "minigrid.envs" and "wfc" not in module and type(env).step in TARGET_ATTRIBUTES


class Levels(NamedTuple):
    """A batch of initial states."""

    grids: Tensor
    agents: Tensor
    views: Tensor
    """The agent's view, or the four of its panorama."""


class LevelGenerator(LevelEncoder):
    """Provides the encoder's levels as tensors."""

    def allocate_levels(self, count: int) -> Levels:
        records = np.zeros(count, self.record_dtype)
        records["grids"] = WALL
        return _to_levels(records)

    def generate(self, seeds: range) -> Levels:
        """Return one level for each of the consecutive `seeds`, cycling through the tasks."""
        stream = LevelStream(self, seeds.start, 0, len(seeds), is_finite=True, core_count=torch.get_num_threads())
        return self.read_levels(stream, len(seeds))

    def read_levels(self, stream: LevelStream, count: int) -> Levels:
        return _to_levels(np.frombuffer(b"".join(stream.read_records(count)), self.record_dtype))


def _to_levels(records: np.ndarray) -> Levels:
    return Levels(*(torch.from_numpy(records[name].copy()) for name in Levels._fields))


class LevelPool(nn.Module):
    """A seed's stream of levels, of which the newest `size` are stored for reuse.

    A reset gets a new level while `generated_count < size + step_count / refresh`, and a random stored one otherwise.
    The buffers are only written in place.
    """

    grids: Tensor
    agents: Tensor
    views: Tensor

    def __init__(self, level_generator: LevelGenerator, size: int, refresh: int, device: torch.device) -> None:
        super().__init__()
        self.level_generator = level_generator
        self.size = size
        self.refresh = refresh
        for name, tensor in level_generator.allocate_levels(size)._asdict().items():
            self.register_buffer(name, tensor.to(device))
        self.generator = torch.Generator()
        self.reseed(0)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.generated_count = self.sampled_count = self.step_count = 0
        self.generator.manual_seed(seed)
        self._stream: LevelStream | None = None

    def sample_levels(self, count: int) -> Levels:
        """Return the levels of the next `count` episodes."""
        new_count = min(count, self.size, self._count_due_levels()) if self.refresh else count
        slots = torch.randint(self.size, (count,), generator=self.generator)
        if new_count:
            slots[:new_count] = self._store_new_levels(new_count)
        self.sampled_count += count
        slots = slots.to(self.grids.device, non_blocking=True)
        return Levels(*(tensor.index_select(0, slots) for tensor in (self.grids, self.agents, self.views)))

    def _count_due_levels(self) -> int:
        return self.size + self.step_count // self.refresh - self.generated_count

    def _store_new_levels(self, count: int) -> Tensor:
        """Overwrite the `count` oldest levels, at most `size`, and return their slots as a CPU tensor."""
        if self._stream is None or self._stream.process_id != os.getpid():  # A forked process has no workers.
            first_seed = derive_level_seed(self.seed, 0)
            self._stream = LevelStream(
                self.level_generator,
                first_seed,
                self.generated_count,
                self.size,
                is_finite=False,
                core_count=torch.get_num_threads(),
            )
        new_levels = self.level_generator.read_levels(self._stream, count)
        slots = torch.arange(self.generated_count, self.generated_count + count) % self.size
        device_slots = slots.to(self.grids.device, non_blocking=True)
        for tensor, new in zip((self.grids, self.agents, self.views), new_levels, strict=True):
            tensor.index_copy_(0, device_slots, new.to(tensor.device, non_blocking=True))
        self.generated_count += count
        return slots

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stream": None}

    def get_extra_state(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("seed", "generated_count", "sampled_count", "step_count")}
        return {"counters": counters, "generator": self.generator.get_state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, value in state["counters"].items():
            setattr(self, name, value)
        self.generator.set_state(state["generator"].cpu())
        self._stream = None
