"""The wrappers of the studies, for `--wrappers`, which passes no arguments."""

import gymnasium
from gymnasium.wrappers import RepeatAction, TransformObservation


def repeat_four_times(env):
    return RepeatAction(env, 4)


def halve_screen(env):
    """Keep every second row and column of ViZDoom's screen, whose smallest size is 160 x 120."""
    height, width, channel_count = env.observation_space["screen"].shape
    space = gymnasium.spaces.Box(0, 255, (height // 2, width // 2, channel_count), "uint8")
    return TransformObservation(env, lambda observation: observation["screen"][::2, ::2], space)


class ReportSuccess(gymnasium.Wrapper):
    """Reports success from a positive reward on. ViZDoom may end the episode one step after that reward."""

    def reset(self, **kwargs):
        self.is_success = False
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_success |= reward > 0
        return observation, reward, terminated, truncated, info | {"is_success": self.is_success}
