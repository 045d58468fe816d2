"""A user's env, wrappers and bonus, which tests name as `custom_env:...`."""

import gymnasium
import numpy as np
import torch

from tire_torchrl import IntrinsicReward


class Counter(gymnasium.Env):
    """Observes the step index, and terminates after `length` steps with a reward of 1 each."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length):
        if length < 1:
            raise ValueError("length must be positive")
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([self.step_count]), 1.0, self.step_count == self.length, False, {}

    def render(self):
        return np.full((8, 8, 3), 10 * self.step_count, np.uint8)


class DoubleReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class IncrementReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class ReportSuccess(gymnasium.Wrapper):
    """Every second episode is reported as a success on its last step. `info` also has the step index."""

    episode_count = 0

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"index": observation[0], "text": "a"}
        if terminated:
            self.episode_count += 1
            info["is_success"] = self.episode_count % 2 == 0
        return observation, reward, terminated, truncated, info


class ReportEarlySuccess(gymnasium.Wrapper):
    """Reports `success` as 1 on the first two steps of an episode, and as 0 afterwards."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"success": np.float32(observation[0] <= 2)}


class ReturnFourValues(gymnasium.Wrapper):
    def step(self, action):
        return super().step(action)[:4]


def repeat_observation(env):
    return gymnasium.wrappers.FrameStackObservation(env, 2)


def return_none(env):
    return None


class Constant(IntrinsicReward):
    def __init__(self, in_keys, value=1.0):
        super().__init__(in_keys)
        self.value = float(value)

    def bonus(self, rollout):
        return torch.full_like(rollout.start, self.value, dtype=torch.float32)


gymnasium.register("Counter-v0", Counter)
gymnasium.register("ThresholdCounter-v0", Counter, reward_threshold=1)
