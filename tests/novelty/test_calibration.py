"""Calibration coarsens the state keys of observations that are new at almost every step of a random policy."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from training_helpers import load_last_checkpoint, train

from tire_torchrl import TIRE, Count, EpisodicRarity, make_env

STEP_COUNT = 100
SIDE = 5
PADDLE, BALL, WALL = range(3)


class RandomWalk(gymnasium.Env):
    """A position in `size` dimensions, split between two entries."""

    def __init__(self, size):
        self.action_space = spaces.Box(-1, 1, (size,))
        self.observation_space = spaces.Dict({name: spaces.Box(-np.inf, np.inf, (size,)) for name in "ab"})

    def reset(self, *, seed=None, options=None):
        self.position = np.zeros(self.action_space.shape, np.float32)
        return {"a": self.position, "b": 100 * self.position}, {}

    def step(self, action):
        self.position = self.position + action
        return {"a": self.position, "b": 100 * self.position}, 0.0, False, False, {}


class Paddle(gymnasium.Env):
    """A binary grid with a paddle that `moves[action]` shifts, and a ball that cycles through `ball_period` cells."""

    action_space = spaces.Discrete(3)

    def __init__(self, ball_period=SIDE**2, moves=(0, -1, 1), channel_axis=-1):
        self.ball_period = ball_period
        self.moves = moves
        self.channel_axis = channel_axis
        self.observation_space = spaces.Box(0, 1, self.reset()[0].shape, bool)

    def reset(self, *, seed=None, options=None):
        self.paddle = 0
        self.ball = 0
        return self.build_grid(), {}

    def step(self, action):
        self.paddle = (self.paddle + self.moves[action]) % SIDE
        self.ball = (self.ball + 1) % self.ball_period
        return self.build_grid(), 0.0, False, False, {}

    def build_grid(self):
        grid = np.zeros((SIDE, SIDE, 3), bool)
        grid[-1, self.paddle, PADDLE] = True
        grid[*divmod(self.ball, SIDE), BALL] = True
        grid[0, :, WALL] = True
        return np.moveaxis(grid, -1, self.channel_axis)


gymnasium.register("CalibrationWalk-v0", RandomWalk, max_episode_steps=50)
gymnasium.register("CalibrationPaddle-v0", Paddle, max_episode_steps=20)


def calibrate_reward(reward_class, task, **env_kwargs):
    env = make_env(task, 4, env_kwargs=env_kwargs)
    reward = reward_class(env.counted_keys)
    reward.calibrate(env, STEP_COUNT)
    return reward, env


def compute_nonzero_fraction(reward, env):
    batch = reward(env.rollout(STEP_COUNT, break_when_any_done=False))
    return float(batch["next", "intrinsic_reward"].ne(0).float().mean())


def get_width_factors(hasher):
    return torch.cat([moments.fitted_std / moments.variance.sqrt() for moments in hasher.moments])


def test_calibrate_high_dimensional_vectors_widens_all_buckets_equally():
    reward, env = calibrate_reward(TIRE, "CalibrationWalk-v0", size=6)
    factors = get_width_factors(reward.gate.hasher)
    assert factors.min() > 2
    torch.testing.assert_close(factors, factors[0].expand(12), rtol=1e-5, atol=0)
    assert 0.25 < compute_nonzero_fraction(reward, env) < 0.7


@pytest.mark.parametrize(("reward_class", "size", "path"), [(TIRE, 1, "gate.hasher"), (Count, 6, "hasher")])
def test_calibrate_low_novel_fraction_or_count_key_keeps_bucket_width(reward_class, size, path):
    reward, _ = calibrate_reward(reward_class, "CalibrationWalk-v0", size=size)
    assert get_width_factors(reward.get_submodule(path)).tolist() == pytest.approx([1] * 2 * size)


@pytest.mark.parametrize("channel_axis", [-1, 0])
@pytest.mark.parametrize("reward_class", [TIRE, EpisodicRarity])
def test_calibrate_binary_grid_ignores_action_independent_channel(reward_class, channel_axis):
    reward, env = calibrate_reward(reward_class, "CalibrationPaddle-v0", channel_axis=channel_axis)
    assert reward.gate.hasher.channel_masks[0].is_kept.flatten().tolist() == [True, False, True]
    assert 0.1 < compute_nonzero_fraction(reward, env) <= (SIDE - 1) / 20  # each further paddle position, once


@pytest.mark.parametrize(
    "env_kwargs",
    [{"ball_period": 2}, {"ball_period": 1, "moves": (1, 2, 3), "max_episode_steps": 3}],
    ids=["low-novel-fraction", "zero-action-moves-agent"],
)
def test_calibrate_binary_grid_without_distractor_keeps_all_channels(env_kwargs):
    reward, _ = calibrate_reward(TIRE, "CalibrationPaddle-v0", **env_kwargs)
    assert not reward.gate.hasher.channel_masks[0].is_kept.numel()


def test_recipe_on_binary_grid_saves_channel_mask():
    directory = train("run", task="CalibrationPaddle-v0", steps=128)
    is_kept = load_last_checkpoint(directory)["shaping"]["bonus.gate.hasher.channel_masks.0.is_kept"]
    assert is_kept.tolist() == [True, False, True]
