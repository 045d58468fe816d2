import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tire_torchrl import DEIR, E3B, ETD, ICM, RE3, RIDE, RND, SND, NovelD, make_env
from tire_torchrl.config.reward_configs import RewardContext
from tire_torchrl.config.run_config import BONUS_TRAINING_SETTINGS, find_changed_settings
from tire_torchrl.recipes.agent57 import Agent57Config
from tire_torchrl.recipes.dqn import DQNConfig
from tire_torchrl.recipes.impala import ImpalaConfig
from tire_torchrl.recipes.ppo import PPOConfig


@pytest.mark.parametrize("config_class", [PPOConfig, DQNConfig])
def test_tire_preset_on_atari_does_not_clip_rewards(config_class):
    assert config_class(task="Pong").clip_reward
    assert not config_class(task="Pong", preset="paper").clip_reward


def test_tire_preset_in_dqn_updates_at_every_step():
    assert [DQNConfig(task="Pong", preset=preset).steps_per_update for preset in ("default", "paper")] == [4, 1]


def test_rnd_preset_in_ppo_matches_published_settings():
    config = PPOConfig(task="Pong", preset="paper", reward="rnd")
    batch_size = config.num_envs * config.rollout
    assert config.bonus_updates == config.epochs * batch_size / config.minibatch == 16
    assert config.bonus_minibatch == config.minibatch / 4
    assert (config.reward_scale, config.reward_scale * config.weight) == (2, 1)
    assert (config.entropy, config.learning_rate, config.max_grad_norm) == (0.001, 1e-4, math.inf)
    assert (config.normalize_advantage, config.clip_reward) == (False, True)


@pytest.mark.parametrize("config_class", [DQNConfig, ImpalaConfig, Agent57Config])
@pytest.mark.parametrize("reward", ["rnd", "snd", "drnd"])
def test_preset_in_another_recipe_changes_only_the_bonus(config_class, reward):
    baseline, config = (config_class(task="Pong", preset="paper", reward=name).to_dict() for name in ("tire", reward))
    sections = {name.partition(".")[0] for name in find_changed_settings(baseline, config)}
    assert (
        sections
        <= {"reward", reward, "weight", "standardize", "scale_by_return", "clip_reward"} | BONUS_TRAINING_SETTINGS
    )


def test_preset_for_an_expression_keeps_the_recipes_learner():
    config = PPOConfig(task="Pong", preset="paper", reward="tire+rnd")
    assert (config.gamma, config.bonus_gamma, config.num_envs, config.rnd.architecture) == (0.99, None, 16, "paper")
    assert not config.clip_reward


def test_preset_selects_authors_layers_only_for_their_observations():
    tasks = ("Pong", "MiniGrid-DoorKey-8x8-v0")
    assert [PPOConfig(task=task, preset="paper", reward="rnd").rnd.architecture for task in tasks] == [
        "paper",
        "default",
    ]
    assert [PPOConfig(task=task, preset="paper", reward="etd").etd.architecture for task in tasks] == [
        "default",
        "paper",
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 10**8), ({"steps": 5e8}, 5 * 10**8), ({"final_learning_rate": None}, None), ({"reward": "e3b"}, None)],
)
def test_impala_preset_anneals_learning_rate_over_at_least_1e8_steps(settings, expected):
    config = ImpalaConfig(preset="paper", **settings)
    assert config.anneal_steps == expected
    assert config.final_learning_rate == (None if expected is None else 0)


@pytest.mark.parametrize("reward", ["icm", "ride"])
def test_preset_on_minigrid_gives_bonus_of_order_of_task_reward(reward):
    env = make_env("MiniGrid-KeyCorridorS3R3-v0", 1)
    config = PPOConfig(preset="paper", reward=reward)
    bonus = getattr(config, reward).build(RewardContext(env, None, 0, paper=True))
    assert 0 < config.weight * bonus(env.rollout(270))["next", "intrinsic_reward"].sum() < 2


@pytest.mark.parametrize(
    ("reward_class", "width", "network_name", "expected_shapes"),
    [
        (ICM, 256, "encoder.network", [(32, 3, 3, 3), *[(32, 32, 3, 3)] * 3]),
        (RIDE, 256, "encoder.network", [(32, 3, 3, 3), (32, 32, 3, 3), (128, 32, 3, 3)]),
        (RE3, 128, "encoder.network", [(16, 3, 2, 2), (32, 16, 2, 2), (64, 32, 2, 2)]),
        (DEIR, 256, "encoder.network", [(32, 3, 2, 2), (64, 32, 2, 2), (64, 64, 2, 2), (128, 1024)]),
        (
            ETD,
            256,
            "encoder.network",
            [(32, 3, 2, 2), (64, 32, 2, 2), (64, 64, 2, 2), (128, 1024), (256, 128), (64, 256)],
        ),
        (
            NovelD,
            128,
            "distillation.trunk",
            [(32, 3, 3, 3), (128, 32, 3, 3), (512, 128, 3, 3), (1024, 2048), (1024, 1024)],
        ),
        (NovelD, 128, "distillation.predictor", [(1024, 1024), (1024, 1024), (128, 1024), (128, 128), (64, 128)]),
    ],
)
def test_paper_architecture_on_minigrid_has_published_shapes(reward_class, width, network_name, expected_shapes):
    reward = reward_class(["observation"], architecture="paper", width=width)
    reward(make_env("MiniGrid-DoorKey-5x5-v0", 2).rollout(2))
    layers = reward.get_submodule(network_name).get_layers()
    assert [layer.weight.shape for layer in layers if layer.weight.numel()] == expected_shapes
    assert not any("trunk" in name for name in reward.trainable_weights())


def test_e3b_paper_architecture_has_no_sine():
    observations = [torch.randn(2, 3, 5)]
    default, paper = (
        E3B(["observation"], architecture=name).compute_features(observations) for name in ("default", "paper")
    )
    assert_close(default, (5 * paper).sin())


def test_unsquared_loss_is_mean_error_norm():
    batch = make_env("MiniGrid-DoorKey-5x5-v0", 2).rollout(4)
    noveld = NovelD(["observation"], squared_loss=False)
    ride = RIDE(["observation"], squared_loss=False)
    rollout = noveld.to_rollout(batch)
    errors = noveld.distillation(rollout.next_observations)
    assert_close(noveld.loss(rollout)["predictor"], errors.square().sum(-1).sqrt().mean())
    errors = ride.forward_model(ride.encoder(rollout.observations), rollout) - ride.encoder(rollout.next_observations)
    assert_close(ride.loss(rollout)["forward"], 10 * errors.square().sum(-1).sqrt().mean())


def test_snd_max_bonus_clips_bonus():
    batch = make_env("MiniGrid-DoorKey-5x5-v0", 2).rollout(8)
    unclipped = SND(["observation"])(batch.clone())["next", "intrinsic_reward"]
    limit = float(unclipped.mean())
    assert_close(SND(["observation"], limit)(batch)["next", "intrinsic_reward"], unclipped.clamp(max=limit))


def test_re3_paper_distance_matches_reference_loop():
    batch = make_env("CartPole-v1", 4).rollout(5)
    reward = RE3(["observation"], k=2, average_neighbors=True, normalize_distance=True, encoder=lambda values: values)
    states = batch["next", "observation"].double()
    history, expected = [], []
    for step in range(states.shape[1]):
        distances = torch.cdist(states[:, step], states[:, : step + 1].flatten(0, 1)).sort().values
        history.append(distances[:, 1:3].mean(1))
        expected.append((history[-1] / torch.cat(history).std(correction=0)).log1p())
    assert_close(
        reward(batch)["next", "intrinsic_reward"][..., 0], torch.stack(expected, 1).float(), atol=1e-4, rtol=1e-4
    )


def test_rnd_paper_architecture_matches_published_layers():
    distillation = RND(["pixels"], architecture="paper", features=512, width=512).distillation
    images = torch.randn(2, 1, 84, 84)
    for network, linear_shapes in [
        (distillation.target, [(512, 3136)]),
        (distillation.predictor, [(512, 3136), (512, 512), (512, 512)]),
    ]:
        actual = network(images)
        layers = network.get_layers()
        assert [layer.weight.shape for layer in layers[3:]] == linear_shapes
        expected = images
        for layer, stride in zip(layers, (4, 2, 1), strict=False):
            expected = F.leaky_relu(F.conv2d(expected, layer.weight, layer.bias, stride), 0.2)
        expected = expected.permute(0, 2, 3, 1).flatten(1)
        for layer in layers[3:-1]:
            expected = layer(expected).relu()
        assert_close(actual, layers[-1](expected))
