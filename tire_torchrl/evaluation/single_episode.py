"""Limit each env of an evaluation to one episode, so that short episodes get no extra weight."""

from typing import Any

import gymnasium

STEP_LIMIT = 27_000  # for a task without max_episode_steps: Atari's 108,000 frames


class SingleEpisodeWrapper(gymnasium.Wrapper):
    """Skips `step` and `reset` after one episode, until `idle` is cleared, while the other envs finish."""

    idle = False
    last_observation: Any = None

    def reset(self, **arguments: Any) -> Any:
        return (self.last_observation, {}) if self.idle else super().reset(**arguments)

    def step(self, action: Any) -> Any:
        if self.idle:
            return self.last_observation, 0.0, False, False, {}
        self.last_observation, reward, terminated, truncated, _ = super().step(action)
        self.idle = bool(terminated or truncated)
        return self.last_observation, reward, terminated, truncated, {}
