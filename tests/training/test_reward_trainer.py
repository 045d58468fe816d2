import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from training_helpers import LAVA_TASK, load_last_checkpoint, read_metrics, states_equal, train

from tire_torchrl import ETD, RND, make_env
from tire_torchrl.cli import main
from tire_torchrl.config.reward_configs import RewardContext
from tire_torchrl.errors import InputError
from tire_torchrl.recipes.ppo import PPOConfig
from tire_torchrl.training import sequence_window
from tire_torchrl.training.reward_pipeline import RewardPipeline
from tire_torchrl.training.reward_trainer import IntrinsicRewardTrainer
from tire_torchrl.training.sequence_window import SequenceWindow


def make_numbered_batch(env_count, first_step, step_count):
    steps = torch.arange(first_step, first_step + step_count).expand(env_count, -1)
    return TensorDict({"step": steps + 100 * torch.arange(env_count)[:, None]}, steps.shape)


def test_sequence_window_holds_latest_steps_of_first_envs():
    window = SequenceWindow(7)
    assert window.extend(make_numbered_batch(20, 0, 3))["step"][0].tolist() == [2, 0, 1, 2, 0, 1, 2]
    for first_step in (3, 6, 9):
        steps = window.extend(make_numbered_batch(20, first_step, 3))
    assert torch.equal(steps["step"], make_numbered_batch(16, 5, 7)["step"])


def test_sequence_window_above_byte_limit_keeps_fewer_envs(monkeypatch):
    monkeypatch.setattr(sequence_window, "MAX_BYTES", 3 * 7 * 8)
    assert SequenceWindow(7).extend(make_numbered_batch(20, 0, 3)).shape == (3, 7)


def test_trainer_with_short_rollouts_gives_etd_complete_episodes():
    reward = ETD(["observation"], features=4, width=4)
    trainer = IntrinsicRewardTrainer(reward, PPOConfig(reward="etd", num_envs=2, rollout=16))
    max_episode_steps = []

    def record_loss(rollout):
        max_episode_steps.append(int(rollout.episode_step.max()))
        return {}

    steps = reward(make_env("MiniGrid-KeyCorridorS3R3-v0", 2).rollout(48))
    reward.loss = record_loss
    for batch in steps.split(16, 1):
        trainer.update(batch)
    assert max_episode_steps == [16, 32, 48]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"bonus_epochs": 2.0}, 8), ({"bonus_epochs": 2.0, "num_envs": 4}, 1), ({"bonus_updates": 3}, 3)],
)
def test_trainer_update_count_follows_batch_size(settings, expected):
    config = PPOConfig(reward="rnd", bonus_minibatch=512, **settings)
    assert IntrinsicRewardTrainer(RND(["observation"]), config).update_count == expected


def test_run_with_sequence_window_resumes_exactly():
    flags = "--reward etd --bonus-sequence-length 40"
    train("resumed", flags, steps=256)
    main("ppo --resume resumed --steps 384".split())
    assert read_metrics("resumed") == read_metrics(train("uninterrupted", flags, steps=384))


def test_run_with_frozen_bonus_keeps_its_networks():
    def load_networks(name, steps):
        state = load_last_checkpoint(train(name, "--reward rnd --freeze-bonus True", steps=steps))["shaping"]
        return {key: value for key, value in state.items() if "predictor" in key}

    networks = load_networks("short", 128)
    assert networks and states_equal(networks, load_networks("long", 256))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "tire", "freeze_bonus": True}, "--freeze-bonus has no effect"),
        ({"reward": "rnd", "freeze_bonus": True, "bonus_minibatch": 8}, "no effect with --freeze-bonus"),
        ({"reward": "rnd", "bonus_updates": 2, "bonus_epochs": 3.0}, "no effect with --bonus-updates 2"),
        ({"reward": "rnd", "standardize": False, "center": False}, "--center has no effect"),
        ({"reward": "ride", "preset": "paper", "ride": {"features": 8}}, "--ride.features has no effect"),
    ],
)
def test_config_with_ineffective_bonus_setting_raises(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings)


def test_pipeline_clips_mixed_reward_before_scaling_it():
    env = make_env(LAVA_TASK, 4)
    config = PPOConfig(task=LAVA_TASK, reward="tire", standardize=False, weight=10.1, clip_mixed_reward=True)
    pipeline = RewardPipeline(config, RewardContext(env, None, 0, paper=False), None, task_weight=1)
    batch = pipeline(env.rollout(32, break_when_any_done=False))
    mixed = batch["next", "extrinsic_reward"] + 10.1 * batch["next", "intrinsic_reward"]
    assert mixed.max() > 1 > mixed[mixed > 0].min()
    assert_close(batch["next", "reward"], 10 * mixed.clamp(max=1))
    assert_close(pipeline.recompute_reward(batch.clone())["next", "reward"], batch["next", "reward"])
