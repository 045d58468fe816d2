import dataclasses
import pickle
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tire_torchrl.config.command_line import parse_config
from tire_torchrl.errors import InputError
from tire_torchrl.recipes.agent57 import Agent57Config
from tire_torchrl.recipes.dqn import DQNConfig
from tire_torchrl.recipes.impala import ImpalaConfig
from tire_torchrl.recipes.ppo import PPOConfig
from tire_torchrl.recipes.pretrain import PretrainConfig


@dataclasses.dataclass(frozen=True)
class CustomConfig(PPOConfig):
    reward_defaults: ClassVar = {
        ("atari", "episodic-rarity"): {"weight": 0.7, "standardize": False, "scale_by_return": True, "bonus_gamma": 0.9}
    }


@pytest.mark.parametrize("config_class", [PPOConfig, DQNConfig, ImpalaConfig, Agent57Config, PretrainConfig])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"task": "Pong"},
        {"task": "Pong", "reward": "tire"},
        {"task": "CartPole-v1", "reward": "rnd", "preset": "paper"},
    ],
)
def test_constructor_matches_command_line(config_class, settings):
    argv = [f"--{name}={value}" for name, value in settings.items()]
    assert config_class(**settings) == parse_config(config_class, argv)


def test_constructor_on_atari_uses_atari_defaults():
    config = PPOConfig(task="Pong", reward="tire", network={"recurrent": True})
    assert (config.num_envs, config.weight, config.standardize) == (32, 1.0, False)
    assert (config.network.encoder, config.network.recurrent) == ("small", True)
    assert PPOConfig(task="Pong", reward="tire", standardize=True).weight == 0.02


def select_sensor(env):
    return gymnasium.wrappers.FilterObservation(env, ["sensor"])


def stack_frames(env):
    return gymnasium.wrappers.FrameStackObservation(env, 2)


def add_goal(env):
    space = spaces.Dict(observation=env.observation_space, desired_goal=spaces.Box(0, 1, (1,)))
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: {"observation": x, "desired_goal": np.zeros(1)}, space
    )


@pytest.mark.parametrize(
    ("settings", "group"),
    [
        ({"task": "CartPole-v1"}, "other"),
        ({"task": "CartPole-v1", "wrappers": [f"{__name__}:add_goal"]}, "goal"),
        ({"task": "CartPole-v1", "wrappers": [f"{__name__}:add_goal"], "flatten_observations": True}, "other"),
        ({"task": "FrozenLake-v1"}, "discrete"),
        ({"task": "Blackjack-v1"}, "discrete"),
        ({"task": "DeepSea-v0"}, "discrete"),
        ({"task": "CartPole-v1", "wrappers": [f"{__name__}:stack_frames"]}, "other"),
        ({"task": "DeepSea-v0", "env_kwargs": {"size": 64}}, "image"),
        ({"task": "DeepSea-v0", "env_kwargs": {"size": 64}, "network": {"observation_kind": "vector"}}, "other"),
        ({"task": "structured_env:TwoCues-v0"}, "image"),
        ({"task": "structured_env:TwoCues-v0", "wrappers": [f"{__name__}:add_goal"]}, "image"),
        ({"task": "structured_env:TwoCues-v0", "wrappers": [f"{__name__}:select_sensor"]}, "other"),
    ],
)
def test_ppo_defaults_depend_on_wrapped_observation_space(settings, group):
    defaults = PPOConfig.observation_defaults.get(("gymnasium", group), {})
    assert PPOConfig(**settings) == PPOConfig(task="CartPole-v1").with_overrides(defaults | settings)


def test_observation_defaults_yield_to_flags_reward_defaults_and_paper_preset():
    settings = {"task": "CartPole-v1", "wrappers": [f"{__name__}:add_goal"]}
    config = PPOConfig(**settings, gamma=0.5, reward="time-variant-cbet")
    assert (config.gamma, config.weight, config.network.encoder) == (0.5, 1, "fourier")
    assert PPOConfig(**settings, preset="paper") == PPOConfig(task="CartPole-v1", preset="paper").with_overrides(
        settings
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (16, 0, False)),
        ("--network.recurrent True", (64, 3, True)),
        ("--network.recurrent True --rollout 8 --network.forget-bias 0", (8, 0, True)),
        ("--network.recurrent True --preset paper", (128, 0, False)),
        ("--network.recurrent True --task Pong", (32, 0, False)),
    ],
)
def test_lstm_defaults_of_ppo(flags, expected):
    config = parse_config(PPOConfig, flags.split())
    assert (config.rollout, config.network.forget_bias, config.network.presence) == expected


def test_flag_equal_to_minigrid_default_overrides_atari_default():
    config = parse_config(PPOConfig, ["--task", "Pong", "--num_envs", "128", "--network.widths=[128, 64]"])
    assert (config.num_envs, config.network.widths, config.network.encoder) == (128, (128, 64), "small")


def test_default_reward_depends_on_recipe_and_preset():
    assert [PPOConfig().reward, PPOConfig(preset="paper").reward] == ["episodic-rarity", "tire"]
    assert Agent57Config(preset="paper").ngu.features == 32


def test_ppo_tire_flag_without_reward_selects_tire():
    assert parse_config(PPOConfig, ["--task=Pong", "--tire.kappa=200"]) == PPOConfig(
        task="Pong", reward="tire", tire={"kappa": 200.0}
    )
    with pytest.raises(InputError, match="has no effect with --reward episodic-rarity"):
        PPOConfig(reward="episodic-rarity", tire={"kappa": 200.0})


def test_reward_defaults_apply_to_their_suite_and_reward_only():
    config = CustomConfig(task="Pong")
    assert (config.weight, config.scale_by_return, config.bonus_gamma) == (0.7, True, 0.9)
    for settings in ({"reward": "none"}, {"reward": "rnd"}, {"preset": "paper"}, {"task": "CartPole-v1"}):
        other = CustomConfig(**{"task": "Pong"} | settings)
        assert (other.scale_by_return, other.bonus_gamma) == (False, None)
        assert other.weight != 0.7
    standardized = CustomConfig(task="Pong", standardize=True)
    assert (standardized.weight, standardized.scale_by_return, standardized.bonus_gamma) == (0.02, False, 0.9)


def test_constructor_converts_python_values():
    config = PPOConfig(steps=2e6, seed=np.int64(3), out=Path("run"), network={"widths": [np.int64(8)]})
    assert repr((config.steps, config.seed, config.out, config.network.widths)) == "(2000000, 3, 'run', (8,))"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_env": 4}, "did you mean 'num_envs'"),
        ({"num_envs": "4"}, "num_envs is '4'"),
        ({"reward": "none", "weight": 1.0}, "--weight has no effect"),
    ],
)
def test_constructor_with_invalid_setting_raises(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings)


def test_copy_keeps_resolved_values():
    config = PPOConfig(task="Pong")
    assert pickle.loads(pickle.dumps(config)) == config
    assert dataclasses.replace(config, task="CartPole-v1").num_envs == 32
