"""The engine's observations and options as Gymnasium wrappers, for tasks that run on Farama's env."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from minigrid.core.mission import MissionSpace
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import ImgObsWrapper

from tire_torchrl.errors import InputError

if TYPE_CHECKING:  # Level workers import this module, and must not load torch.
    from tire_torchrl.envs.tasks import Task


def select_entries(env: gymnasium.Env, task: "Task") -> gymnasium.Env:
    """Reduce MiniGrid's dictionary to the view. If a wrapper has added to it, remove only the mission's text."""
    if task.flatten_observations:
        return ImgObsWrapper(env)
    declared_space = env.observation_space
    assert isinstance(declared_space, spaces.Dict)
    entries = {key: space for key, space in declared_space.items() if not isinstance(space, MissionSpace)}
    is_standard = entries.keys() <= {"image", "direction"}

    def select(observation: dict[str, Any]) -> Any:
        if undeclared := sorted(observation.keys() - declared_space.keys()):
            raise InputError(
                f"task {task.spec.id!r} returned the observation entries {undeclared}, which its observation_space "
                "lacks; add them to that space in the wrapper that returns them"
            )
        return observation["image"] if is_standard else {key: observation[key] for key in entries}

    return TransformObservation(env, select, entries["image"] if is_standard else spaces.Dict(entries))


def compute_panorama(env: MiniGridEnv) -> np.ndarray:
    """Return the views `[4, 7, 7, 3]` to the east, south, west and north. The agent's direction is restored."""
    direction = env.agent_dir
    views = []
    for env.agent_dir in range(4):
        views.append(env.gen_obs()["image"])
    env.agent_dir = direction
    return np.stack(views)


class PanoramaWrapper(gymnasium.ObservationWrapper):
    """Adds the panorama to an env that observes its image."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        view = env.observation_space
        if view != env.unwrapped.observation_space["image"]:  # type: ignore[index]
            raise InputError("a wrapper changes this task's view, which the panorama would miss; set agent_view_size")
        self.observation_space = spaces.Dict(observation=view, panorama=gymnasium.vector.utils.batch_space(view, 4))

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"observation": observation, "panorama": compute_panorama(self.unwrapped)}


class NoTerminationWrapper(gymnasium.Wrapper):
    """Continues to the step limit. Rewards stop after the step that would have ended the episode."""

    def reset(self, **kwargs: Any) -> Any:
        self.has_terminated = False
        return super().reset(**kwargs)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action)
        reward = 0 if self.has_terminated else reward
        self.has_terminated |= bool(terminated)
        env: Any = self.unwrapped
        x, y = env.agent_pos
        is_on_border = not (0 < x < env.width - 1 and 0 < y < env.height - 1)  # GoToDoor has doors in its outer wall
        return observation, reward, False, truncated or is_on_border, info
