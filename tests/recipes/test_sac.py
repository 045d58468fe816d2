from functools import cache, partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import training_helpers
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from training_helpers import (
    capture_input_error,
    get_setting_names,
    load_last_checkpoint,
    read_json,
    read_metrics,
    states_equal,
)

from tire_torchrl import export_onnx, load_policy, make_env
from tire_torchrl.cli import main
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.recipe_api import NetworkConfig, SACAgent, SharedEncoderSACLoss
from tire_torchrl.recipes import sac

TASK = "TargetAction-v0"
TARGET_ACTION = np.float32([[25, -0.5, 3]])
ACTION_SPACE = gymnasium.spaces.Box(np.float32([[10, -1, 3]]), np.float32([[30, 1, 3]]))
train = partial(training_helpers.train, recipe="sac", task=TASK, steps=128)
make_arguments = partial(training_helpers.make_arguments, recipe="sac", task=TASK, steps=128)


class TargetAction(gymnasium.Env):
    """A constant observation, and a reward that decreases with the action's distance from `TARGET_ACTION`."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, action_space=ACTION_SPACE, reward_unit=1):
        self.action_space = action_space
        self.reward_unit = reward_unit

    def reset(self, *, seed=None, options=None):
        return np.float32([0.5]), {}

    def step(self, action):
        distance = np.abs((action - TARGET_ACTION) / [10, 1, 1]).sum()
        return np.float32([0.5]), -distance * self.reward_unit, False, False, {}


class CameraAndSensor(TargetAction):
    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8), sensor=gymnasium.spaces.Box(-1, 1, (2,))
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


gymnasium.register(TASK, TargetAction, max_episode_steps=2)
gymnasium.register("CameraAndSensor-v0", CameraAndSensor, max_episode_steps=2)
gymnasium.register("UnboundedAction-v0", lambda: TargetAction(gymnasium.spaces.Box(-np.inf, np.inf, (1, 3))))


@pytest.fixture(autouse=True)
def shorten_coverage_calibration(monkeypatch):
    monkeypatch.setattr("tire_torchrl.transforms.episode_statistics.COVERAGE_CALIBRATION_STEPS", 4)


def test_sac_asymmetric_bounds_learns_target_action_and_exports_it():
    flags = "--reward none --steps-per-update 4 --minibatch 64 --gamma 0 --learning-rate 0.01 --alpha 0.01"
    run = train("run", f"{flags} --reward-scale 1 --network.widths 32 32", steps=1024)
    policy = load_policy(run)
    env = make_env(TASK, 2)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actions = policy(env.reset())["action"]
    assert ((actions - torch.from_numpy(TARGET_ACTION)).abs() <= torch.tensor([1.5, 0.15, 0])).all()
    sampled_actions = policy(env.reset())["action"]
    assert (sampled_actions != actions)[..., :2].all()
    assert env.action_spec.is_in(sampled_actions)
    main("evaluate --run run --episodes 8".split())
    main("evaluate --run run --episodes 8 --deterministic True".split())
    sampled, deterministic = (read_json(run / f"evaluation{suffix}.json")[TASK] for suffix in ("", "-deterministic"))
    assert deterministic["return"] == pytest.approx(2 * TargetAction().step(actions[0].numpy())[1], abs=1e-5)
    assert sampled["return"] < deterministic["return"]
    export_onnx(run, "policy.onnx", batch_size=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("policy.onnx", options)
    assert_close(torch.from_numpy(session.run(None, {"observation": env.reset()["observation"].numpy()})[0]), actions)


def test_sac_resumed_run_equals_uninterrupted_run():
    flags = "--reward none --replay.prioritized True --replay.size 200"
    train("uninterrupted", flags, steps=384)
    train("resumed", flags, steps=256)
    main("sac --resume resumed --steps 384".split())
    resumed, uninterrupted = map(load_last_checkpoint, ("resumed", "uninterrupted"))
    for name in ("agent", "loss", "optimizer"):
        assert states_equal(resumed[name], uninterrupted[name])
    assert {"loss/policy", "loss/td", "policy/alpha", "policy/entropy"} <= read_metrics("resumed")[-1].keys()


@pytest.mark.parametrize("encoder", ["auto", "custom_encoders:CameraAndSensor"])
def test_sac_dict_observation_trains_encoder_resumes_and_evaluates(encoder):
    flags = f"--network.encoder {encoder} --num-envs 2 --steps-per-update 32 --reward none"
    initial_state = load_last_checkpoint(train("run", flags, task="CameraAndSensor-v0", steps=32))["agent"]
    main("sac --resume run --steps 64".split())
    main("evaluate --run run --episodes 2".split())
    state = load_last_checkpoint("run")["agent"]
    names = [name for name in state if "convolution" in name]
    assert names and not any(torch.equal(state[name], initial_state[name]) for name in names)
    assert read_json("run/evaluation.json")["CameraAndSensor-v0"]["steps"] == 64


def test_sac_loss_policy_term_has_no_encoder_gradient():
    env = make_env("CameraAndSensor-v0", 2)
    agent = SACAgent(env, NetworkConfig(widths=(8,)))
    loss = SharedEncoderSACLoss(agent, alpha=0.1, target_entropy=-1)
    sac.SoftUpdate(loss, tau=0.1)
    terms = loss(env.rollout(2).reshape(-1))
    terms["loss_actor"].backward()
    assert all(parameter.grad is None for parameter in agent.encoder.parameters())
    assert all(parameter.grad.any() for parameter in agent.policy.parameters())


CHANGES = {
    "minibatch": 8,
    "steps_per_update": 32,
    "learning_starts": 64,
    "tau": 0.5,
    "alpha": 0.001,
    "target_entropy": 0.69,
    "replay.n_step": 1,
    "replay.prioritized": True,
}


@cache
def train_loss_state(flags):
    return load_last_checkpoint(train(f"run{hash(flags)}", f"--reward none {flags}"))["loss"]


def test_sac_setting_table_covers_all_settings():
    names = get_setting_names(sac.SACConfig()) - get_setting_names(RunConfig())
    assert {name for name in names if not name.startswith("replay.")} <= CHANGES.keys()


@pytest.mark.parametrize("name", CHANGES)
def test_sac_changed_setting_changes_parameters(name):
    assert not states_equal(train_loss_state(""), train_loss_state(f"--{name} {CHANGES[name]}"))


def test_sac_scaled_task_reward_gives_same_parameters():
    assert states_equal(train_loss_state(""), train_loss_state('--env-kwargs {"reward_unit":1024}'))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task CartPole-v1", "the actions of CartPole-v1 are discrete; use `tire ppo`"),
        ("--task UnboundedAction-v0", "requires finite action bounds"),
        ("--network.recurrent True", "SAC replays single steps"),
        ("--replay.alpha 1", "no effect"),
        ("--target-entropy 1", "target_entropy is 1"),
        ("--tau 0", "tau is 0"),
        ("--network.widths 1000000 1000000", "needs at least 36,0"),  # 12 bytes for each parameter of three MLPs
    ],
)
def test_sac_invalid_input_prints_one_line_and_creates_no_directory(capsys, flags, message):
    assert message in capture_input_error(capsys, make_arguments("run", flags))
    assert not Path("run").exists()
