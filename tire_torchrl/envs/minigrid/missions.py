"""MiniGrid's and BabyAI's mission text, as tokens."""

import re
import zlib
from functools import lru_cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid import envs
from minigrid.core.mission import MissionSpace
from minigrid.envs.babyai.core.roomgrid_level import BabyAIMissionSpace
from minigrid.envs.obstructedmaze import ObstructedMazeEnv

from tire_torchrl.errors import InputError

MAX_MISSION_LENGTH = 80  # BabyAI's longest missions have four instructions of 17 words, and conjunctions
TOKEN_LIMIT = 2**18
# Tasks with a variable mission that the literature compares without it.
EXPLORATION_CLASSES = (
    envs.KeyCorridorEnv,
    envs.UnlockPickupEnv,
    envs.BlockedUnlockPickupEnv,
    envs.LockedRoomEnv,
    ObstructedMazeEnv,
)


def get_mission_space(env: gymnasium.Env) -> MissionSpace | None:
    """Return the space of the mission's text, unless a wrapper has removed or replaced it."""
    space = env.observation_space.spaces.get("mission") if isinstance(env.observation_space, spaces.Dict) else None
    return space if isinstance(space, MissionSpace) else None


def requires_mission(env: gymnasium.Env) -> bool:
    """Whether the mission of `env` varies between episodes, and the task is not in `EXPLORATION_CLASSES`."""
    space = get_mission_space(env)
    is_variable = isinstance(space, BabyAIMissionSpace) or bool(space is not None and space.ordered_placeholders)
    return is_variable and not isinstance(env.unwrapped, EXPLORATION_CLASSES)


@lru_cache(maxsize=4096)
def tokenize_mission(mission: str) -> np.ndarray:
    """Return a positive hash of each word, padded with zeros. Hashes need no vocabulary, so custom words work too."""
    words = re.findall(r"\w+", mission.lower())
    if len(words) > MAX_MISSION_LENGTH:
        raise InputError(
            f"the mission {mission[:60]!r}... has {len(words)} words, but the limit is {MAX_MISSION_LENGTH}; "
            "shorten it, or use --missions False"
        )
    tokens = np.zeros(MAX_MISSION_LENGTH, np.int32)
    tokens[: len(words)] = [1 + zlib.crc32(word.encode()) % (TOKEN_LIMIT - 1) for word in words]
    return tokens


class MissionRecorder(gymnasium.ObservationWrapper):
    """Keeps the latest mission, which outer wrappers remove from the observation."""

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        self.recorded_mission: str = observation["mission"]
        return observation


class MissionTokenWrapper(gymnasium.ObservationWrapper):
    """Adds the tokens of the mission in `recorder` to an env with a `Dict` space."""

    def __init__(self, env: gymnasium.Env, recorder: MissionRecorder) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        self.recorder = recorder
        token_space = spaces.Box(0, TOKEN_LIMIT - 1, (MAX_MISSION_LENGTH,), np.int32)
        self.observation_space = spaces.Dict({**env.observation_space.spaces, "mission": token_space})

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return observation | {"mission": tokenize_mission(self.recorder.recorded_mission)}
