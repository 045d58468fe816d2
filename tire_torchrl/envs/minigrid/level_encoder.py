"""Run Farama's generators, and encode their levels as bytes. Level workers import this, so it must not load torch."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import minigrid
import numpy as np
from minigrid import envs
from minigrid.envs.obstructedmaze import ObstructedMazeEnv
from minigrid.minigrid_env import MiniGridEnv

from tire_torchrl.envs.minigrid.cells import EMPTY, VIEW_SIZE, WALL, encode_cell
from tire_torchrl.envs.minigrid.missions import MAX_MISSION_LENGTH, tokenize_mission
from tire_torchrl.envs.minigrid.rules import find_rule
from tire_torchrl.envs.minigrid.wrappers import compute_panorama

MARGIN = VIEW_SIZE - 1  # walls around each grid, as wide as the agent's view is deep
# Position, direction, carried, step count, step limit, occlusion mask and has terminated.
# The obstacle positions or the rule's fields follow, and then the mission's tokens.
AGENT_FIELD_COUNT = 7

# The `step` methods that the transition table implements, each with the env attribute that holds its target object.
TARGET_ATTRIBUTES = {
    MiniGridEnv.step: None,
    envs.DynamicObstaclesEnv.step: None,
    envs.UnlockEnv.step: "door",
    envs.UnlockPickupEnv.step: "obj",
    envs.BlockedUnlockPickupEnv.step: "obj",
    envs.KeyCorridorEnv.step: "obj",
    ObstructedMazeEnv.step: "obj",
}
MINIGRID_DIRECTORY = Path(minigrid.__file__).parent

LevelId = tuple[int, int]
"""The index of a task, and a seed."""
EncoderArguments = tuple[list[tuple[Any, dict[str, Any]]], bool, bool]
"""The class and constructor arguments of each env, `with_panorama` and `with_mission`."""


class LevelEncoder:
    """Runs Farama's generators, and encodes their levels as flat grids of equal size.

    Attributes:
        key: A digest of everything but the `LevelId` that determines a record. It is empty if that includes code of the
            user, and then the levels are neither cached nor generated in other processes.
    """

    def __init__(self, farama_envs: Sequence[MiniGridEnv], with_panorama: bool, with_mission: bool = False) -> None:
        self.farama_envs = farama_envs
        self.with_panorama = with_panorama
        self.with_mission = with_mission
        self.column_count = max(env.width for env in farama_envs) + 2 * MARGIN
        self.stride = max(env.height for env in farama_envs) + MARGIN  # adjacent columns have one margin between them
        self.has_obstacles = isinstance(farama_envs[0], envs.DynamicObstaclesEnv)
        self.rule = find_rule(farama_envs[0])
        obstacle_count = farama_envs[0].n_obstacles if self.has_obstacles else 0
        task_field_count = obstacle_count if self.rule is None else self.rule.field_count
        self.task_columns = slice(AGENT_FIELD_COUNT, AGENT_FIELD_COUNT + task_field_count)
        mission_length = MAX_MISSION_LENGTH if with_mission else 0
        self.mission_columns = slice(self.task_columns.stop, self.task_columns.stop + mission_length)
        self.record_dtype = np.dtype(
            [
                ("grids", np.uint8, (self.column_count * self.stride + MARGIN,)),
                ("agents", np.int64, (self.mission_columns.stop,)),
                ("views", np.uint8, (4 if with_panorama else 1, VIEW_SIZE, VIEW_SIZE, 3)),
            ]
        )
        constructors = [(type(env), dict(env.spec.kwargs)) for env in farama_envs]
        self.arguments: EncoderArguments = (constructors, with_panorama, with_mission)
        is_described = _is_described_by_repr(constructors)
        self.key = hashlib.sha256(_hash_code() + repr(self.arguments).encode()).digest()[:16] if is_described else b""

    def get_level_key(self, level_id: LevelId) -> bytes:
        return self.key + b"%d:%d;" % level_id

    def generate_record(self, level_id: LevelId) -> bytes:
        """Return the level as one element of `record_dtype`."""
        task_index, seed = level_id
        record = np.zeros((), self.record_dtype)
        agent = record["agents"]
        env = self.farama_envs[task_index]
        view = env.reset(seed=seed)[0]["image"]
        record["views"] = compute_panorama(env) if self.with_panorama else view
        record["grids"] = WALL
        self._encode_grid(env, record["grids"])
        occlusion_mask = 0 if env.see_through_walls else -1
        position = self._to_flat_index(*env.agent_pos)
        agent[:AGENT_FIELD_COUNT] = [position, env.agent_dir, EMPTY, 0, env.max_steps, occlusion_mask, 0]
        if self.has_obstacles:
            agent[self.task_columns] = [self._to_flat_index(*ball.cur_pos) for ball in env.obstacles]
        if self.rule is not None:
            agent[self.task_columns] = self.rule.encode_fields(env, self._to_flat_index)
        if self.with_mission:
            agent[self.mission_columns] = tokenize_mission(env.mission)
        return record.tobytes()

    def _encode_grid(self, env: MiniGridEnv, grid: np.ndarray) -> None:
        attribute = TARGET_ATTRIBUTES.get(type(env).step)
        target = getattr(env, attribute) if attribute else None
        codes = {obj: encode_cell(obj, obj is target) for obj in set(env.grid.grid)}
        cells = np.frombuffer(bytes(map(codes.__getitem__, env.grid.grid)), dtype=np.uint8)
        area = grid[MARGIN:].reshape(self.column_count, self.stride)[MARGIN:]
        area[: env.width, : env.height] = cells.reshape(env.height, env.width).T

    def _to_flat_index(self, x: int, y: int) -> int:
        return (x + MARGIN) * self.stride + y + MARGIN


def build_encoder(arguments: EncoderArguments) -> LevelEncoder:
    """Rebuild an encoder from its `arguments`, in another process."""
    constructors, with_panorama, with_mission = arguments
    specs = [gymnasium.envs.registration.EnvSpec("Level-v0", cls, kwargs=kwargs) for cls, kwargs in constructors]
    farama_envs = [gymnasium.make(spec, disable_env_checker=True).unwrapped for spec in specs]
    return LevelEncoder(farama_envs, with_panorama, with_mission)


def _is_described_by_repr(value: Any) -> bool:
    """Whether `value` consists of literals, and of MiniGrid's classes with none of their methods replaced."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_described_by_repr, value.items() if type(value) is dict else value))
    if isinstance(value, type) and value.__module__.startswith("minigrid."):
        bases = [base for base in value.__mro__ if base.__module__.startswith("minigrid.")]
        methods = [member for base in bases for member in vars(base).values() if inspect.isfunction(member)]
        return all(method.__globals__["__name__"].startswith("minigrid.") for method in methods)
    return value is None or type(value) in (bool, int, float, str)


@cache
def _hash_code() -> bytes:
    """Hash the source of MiniGrid and of the encoding, as either may be edited without a change of its version."""
    versions = [minigrid.__version__, gymnasium.__version__, np.__version__, sys.version_info[:2], sys.byteorder]
    digest = hashlib.sha256(repr(versions).encode())
    functions: list[Any] = [build_encoder, encode_cell, tokenize_mission, find_rule, compute_panorama]
    paths = [Path(inspect.getfile(inspect.unwrap(function))) for function in functions]
    for path in [*paths, *sorted(MINIGRID_DIRECTORY.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.digest()
