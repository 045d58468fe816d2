from functools import cache, partial
from pathlib import Path

import pytest
import torch
import training_helpers
from training_helpers import (
    capture_input_error,
    get_setting_names,
    load_last_checkpoint,
    read_json,
    read_metrics,
    states_equal,
)

from tire_torchrl import make_env
from tire_torchrl.cli import main
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.recipes import agent57

train = partial(training_helpers.train, recipe="agent57")
make_arguments = partial(training_helpers.make_arguments, recipe="agent57")
PRESETS = ["default", "meme"]


@pytest.mark.parametrize(("preset", "steps"), [("default", 8000), ("meme", 64_000)])
def test_each_preset_solves_empty_room(preset, steps):
    extra_flags = (
        f"--reward tire --num-envs 32 --steps-per-update 96 --learning-starts 500 --steps {steps} --wandb disabled"
        " --frozen-evaluation False"
    )
    main(f"agent57 --preset {preset} --task MiniGrid-Empty-Random-5x5-v0 {extra_flags} --out run".split())
    main("evaluate --run run --episodes 20".split())
    assert read_json("run/evaluation.json")["MiniGrid-Empty-Random-5x5-v0"]["return"] >= 0.75  # 0.35 at random


@pytest.mark.parametrize("preset", PRESETS)
def test_resumed_run_equals_uninterrupted_run(preset):
    extra_flags = f"--preset {preset} --replay.size 400 --checkpoint-seconds 0 --final-weight 0 --anneal-steps 2000"
    train("uninterrupted", extra_flags, steps=768)
    train("resumed", extra_flags, steps=512)
    main("agent57 --resume resumed --steps 768".split())
    assert read_metrics("resumed") == read_metrics("uninterrupted")
    assert states_equal(load_last_checkpoint("resumed"), load_last_checkpoint("uninterrupted"))
    weight = load_last_checkpoint("uninterrupted")["agent"]["network.max_beta"].item()
    assert weight == pytest.approx(10 * read_metrics("uninterrupted")[-1]["bonus/weight"])


@pytest.mark.parametrize(
    ("task", "extra_flags"),
    [
        ("CartPole-v1", "--reward none --workers 2"),
        ("ALE/Pong-v5", "--preset meme --reward count --rollout 16 --minibatch 1 --log-every 32 --steps-per-update 32"),
    ],
)
def test_other_suites_train_and_resume(task, extra_flags):
    train("run", f"{extra_flags} --family.head-width 8", task=task, steps=32)
    steps = read_metrics("run")[-1]["step"]
    main(f"agent57 --resume run --steps {2 * steps} --workers 1".split())
    assert read_metrics("run")[-1]["step"] == 2 * steps and read_metrics("run")[-1]["loss/td"] > 0


def test_evaluation_uses_arm_with_best_mean_return():
    state = load_last_checkpoint(train("run", "--reward none --video-every 512", task="CartPole-v1"))["bandit"]
    means = {
        int(arm): state["reward_history"][state["arm_history"] == arm].mean() for arm in state["arm_history"].unique()
    }
    assert len(means) > 1 and state["reward_history"].min() >= 8  # complete episodes, in unscaled task reward
    agent = SavedAgent(Path("run")).build(env := make_env("CartPole-v1", 8))
    batch = agent.add_env_transforms(env).rollout(30, agent, break_when_any_done=False)
    assert batch["arm"].eq(max(means, key=means.get)).all() and batch["next", "epsilon"].eq(0.125).all()


CHANGES = {
    "weight": "0.3",
    "reward_scale": "3",
    "gamma": "0.999",
    "least_gamma": "0.1",
    "middle_gamma": "0.98",
    "minibatch": "8",
    "steps_per_update": "16",
    "learning_starts": "200",
    "target_every": "1",
    "adam_epsilon": "0.1",
    "max_grad_norm": "1e-9",
    "bandit_window": "1",
    "bandit_epsilon": "1",
    "bandit_optimism": "1e6",
    "family.size": "11",
    "family.shared": "False",
    "family.distilled": "False",
    "family.head_width": "4",
    "family.epsilon": "0.01",
    "family.epsilon_power": "1",
    "loss.returns": "retrace",
    "loss.trace_decay": "0",
    "loss.epsilon": "1",
    "loss.tolerance": "0",
    "loss.trust_region": "None",
    "loss.normalize": "False",
    "replay.size": "216",
    "replay.alpha": "0",
    "replay.beta": "1",
    "replay.length": "7",
    "replay.period": "3",
    "replay.burn_in": "0",
}
BASE = "--preset meme --reward count --family.size 10 --rollout 8 --num-envs 12 --steps-per-update 96 --device cpu"


@cache
def train_parameters(extra_flags):
    run = train(f"run{len(extra_flags)}", f"{BASE} {extra_flags}", task="FrozenLake-v1", steps=288)
    return {
        name: value
        for name, value in load_last_checkpoint(run)["agent"].items()
        if torch.is_tensor(value) and value.ndim
    }


def test_setting_table_covers_all_settings():
    assert get_setting_names(agent57.Agent57Config()) - get_setting_names(RunConfig()) <= CHANGES.keys() | {
        "replay.on_disk"
    }


@pytest.mark.parametrize("name", CHANGES)
def test_every_setting_changes_trained_parameters(name):
    context = "--loss.trust-region None" * (
        name == "target_every"
    )  # within the region, the target network has no effect
    assert not states_equal(train_parameters(context), train_parameters(f"{context} --{name} {CHANGES[name]}"))


def test_atari_presets_match_published_settings():
    paper, meme = (agent57.configure(["--task=Pong", f"--preset={name}"]) for name in ("paper", "meme"))
    assert (paper.reward, paper.weight, paper.standardize, paper.family.size) == ("ngu", 0.3, False, 32)
    assert (paper.replay.length, paper.minibatch, paper.target_every, paper.loss.returns) == (160, 64, 1500, "retrace")
    assert (meme.network.encoder, meme.family.shared, meme.loss.tolerance) == ("nfnet", True, 0.01)


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        ("--task Pendulum-v1", "this task's actions are continuous"),
        ("--network.recurrent False", "has an LSTM"),
        ("--network.encoder nfnet", "needs an image"),
        ("--replay.size 200", "raise it to 208"),
        ("--replay.burn-in 9", "--replay.burn-in 9"),
        ("--middle-gamma 0.92", "--family.size of 10"),
        ("--least-gamma 0.99", "least_gamma is 0.99"),
        ("--loss.tolerance 1", "no effect on Retrace"),
        ("--family.size 1", "family.size is 1"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(capsys, extra_flags, message):
    assert message in capture_input_error(capsys, make_arguments("run", extra_flags))
    assert not Path("run").exists()


def test_meme_preset_and_agent57_explorer_are_rejected_by_other_recipes(capsys):
    assert "is for agent57" in capture_input_error(capsys, "ppo --preset meme")
    train("run", "--reward none", steps=1)
    assert "learned action values" in capture_input_error(
        capsys, f"transfer --explorer run --task {training_helpers.LAVA_TASK}"
    )


@pytest.mark.filterwarnings("ignore")
def test_divergence_prints_one_line(capsys):
    assert "diverged" in capture_input_error(capsys, make_arguments("run", "--learning-rate 1e30 --reward none"))
