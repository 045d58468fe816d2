"""IMPALA, pre-training and transfer."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from training_helpers import (
    LAVA_TASK,
    capture_input_error,
    get_setting_names,
    list_checkpoints,
    load_last_checkpoint,
    make_arguments,
    read_json,
    read_metrics,
    states_equal,
    train,
)

from tire_torchrl import make_env
from tire_torchrl.agents.actor_critic import ActorCritic
from tire_torchrl.cli import main
from tire_torchrl.config.command_line import parse_config
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.objectives.vtrace import VTraceLoss
from tire_torchrl.recipes import impala, pretrain

OBSTACLES = "MiniGrid-Dynamic-Obstacles-5x5-v0"


@pytest.fixture
def loss_inputs(monkeypatch):
    """The groups of rollouts after the loss has written to them."""
    groups = []
    forward = VTraceLoss.forward

    def record_group(loss, group):
        terms = forward(loss, group)
        groups.append(group.detach().clone())
        return terms

    monkeypatch.setattr(VTraceLoss, "forward", record_group)
    return groups


def test_impala_learns():
    main("impala --task MiniGrid-DoorKey-5x5-v0 --steps 3e5 --out run --wandb disabled".split())
    assert read_json("run/summary.json")["return"] > 0.9


@pytest.mark.parametrize(
    ("recipe", "reward"),
    [("impala", "tire"), ("ppo", "count"), ("pretrain", "cbet"), ("pretrain", "time-variant-cbet")],
)
def test_each_recipe_and_reward_resumes_exactly(recipe, reward):
    train("uninterrupted", f"--reward {reward}", recipe=recipe)
    train("resumed", f"--reward {reward}", recipe=recipe, steps=256)
    main(f"{recipe} --resume resumed --steps 512".split())
    assert read_metrics("resumed") == read_metrics("uninterrupted")
    assert states_equal(load_last_checkpoint("resumed"), load_last_checkpoint("uninterrupted"))


@pytest.mark.parametrize("task", ["Pendulum-v1", "ALE/Pong-v5", "BabyAI-OpenRedDoor-v0"])
def test_pretrain_each_suite_has_positive_bonus(task):
    train("run", "--network.recurrent True", recipe="pretrain", task=task, steps=256)
    assert read_metrics("run")[-1]["bonus/mean"] > 0


CHANGES = {
    "rollouts_per_update": "2",
    "rmsprop_alpha": "0.5",
    "rmsprop_eps": "0.1",
    "entropy": "0.5",
    "value": "3",
    "max_grad_norm": "0.001",
}


def test_setting_table_covers_all_settings():
    assert get_setting_names(impala.ImpalaConfig()) - get_setting_names(RunConfig()) == CHANGES.keys()


@cache
def train_parameters(extra_flags):
    return load_last_checkpoint(train(f"run{len(extra_flags)}", extra_flags, recipe="impala", steps=256))["agent"]


@pytest.mark.parametrize("name", [*CHANGES, "gamma", "learning_rate", "final_learning_rate"])
def test_changed_setting_changes_parameters(name):
    assert not states_equal(train_parameters(""), train_parameters(f"--{name} {CHANGES.get(name, 0.01)}"))


def test_paper_preset_matches_thesis_network_and_optimizer():
    config = parse_config(pretrain.PretrainConfig, ["--preset=paper"])
    agent = ActorCritic(make_env(LAVA_TASK), config.network)
    convolutions, layers, lstm, heads = 896 + 2 * 9248, 33 * 1024 + 1025 * 1024, 2 * 4 * 2050 * 1024, 8 * 1025
    assert sum(weight.numel() for weight in agent.parameters()) == convolutions + layers + lstm + heads
    assert (config.learning_rate, config.rmsprop_alpha, config.rmsprop_eps, config.max_grad_norm) == (
        1e-4,
        0.99,
        1e-5,
        40,
    )
    assert (config.entropy, config.value, config.gamma, config.rollout, config.rollouts_per_update) == (
        5e-4,
        0.5,
        0.99,
        100,
        40,
    )
    assert config.num_envs == 40  # one count table for each of the reference code's actors
    assert (config.weight, config.cbet.scale, config.cbet.reset_probability, config.standardize) == (
        1,
        0.005,
        0.001,
        False,
    )


def test_pretrain_uses_only_bonus_and_never_terminates(loss_inputs):
    train("run", "--weight 1 --reward-scale 1", recipe="pretrain", task="MiniGrid-Empty-5x5-v0", steps=4096)
    next_entries = torch.cat([group["next"] for group in loss_inputs])
    assert next_entries["extrinsic_reward"].any()
    assert torch.equal(next_entries["reward"], next_entries["normalized_intrinsic_reward"])
    assert not next_entries["terminated"].any()
    assert read_json("run/summary.json")["episode_length"] == 100
    assert read_json("run/summary.json")["success_rate"] > 0


def test_bonus_changes_advantages_and_policy_ignores_panorama(loss_inputs):
    for reward in ("cbet", "none"):
        train(reward, f"--reward {reward}", recipe="impala", task="MiniGrid-MultiRoom-N6-v0", steps=128)
    assert "panorama" in loss_inputs[0]
    assert not torch.allclose(loss_inputs[0]["advantage"], loss_inputs[len(loss_inputs) // 2]["advantage"])
    assert SavedAgent(Path("cbet")).build(make_env(LAVA_TASK)).in_keys == ["observation"]


@pytest.mark.parametrize("extra_flags", ["", "--network.recurrent True"])
def test_transfer_freezes_explorer_and_resumes_without_its_directory(extra_flags):
    explorer = load_last_checkpoint(train("explorer", extra_flags, recipe="pretrain"))["agent"]
    saved = list_checkpoints("explorer")[-1].read_bytes()
    train("uninterrupted", "--explorer explorer", recipe="transfer")
    early = load_last_checkpoint(train("resumed", "--explorer explorer", recipe="transfer", steps=256))["agent"]
    assert list_checkpoints("explorer")[-1].read_bytes() == saved
    shutil.rmtree("explorer")
    main("transfer --resume resumed --steps 512".split())
    main("evaluate --run resumed --episodes 3".split())
    late = load_last_checkpoint("resumed")["agent"]
    assert states_equal(late, load_last_checkpoint("uninterrupted")["agent"])
    assert all(torch.equal(weight, late[f"explorer.{name}"]) for name, weight in explorer.items())
    assert not any(states_equal(early[name], late[name]) for name in late if not name.startswith(("explorer.", "_")))


def test_transfer_with_different_action_meanings_is_rejected(capsys):
    train("pong", recipe="pretrain", task="ALE/Pong-v5", steps=1)
    assert "actions differ" in capture_input_error(
        capsys, make_arguments("run", "--explorer pong", recipe="transfer", task="ALE/Qbert-v5")
    )
    train("run", "--explorer pong", recipe="transfer", task="ALE/SpaceInvaders-v5", steps=1)


def test_time_variant_cbet_is_not_normalized_by_default(loss_inputs):
    train("run", "--reward time-variant-cbet --reward-scale 1", recipe="pretrain", steps=128)
    assert torch.equal(loss_inputs[0]["next", "reward"], loss_inputs[0]["next", "intrinsic_reward"])


def test_explorer_with_three_actions_is_evaluated_on_training_task():
    train("run", recipe="pretrain", task=OBSTACLES, steps=128)
    main("evaluate --run run --episodes 2".split())
    assert list(read_json("run/evaluation.json")) == [OBSTACLES]


def test_transfer_without_explorer_equals_impala():
    baseline = train("baseline", "--explorer none", recipe="transfer")
    assert read_metrics(baseline) == read_metrics(train("impala", "--reward none", recipe="impala"))


def test_transfer_with_fewer_actions_uses_first_logits(capsys):
    train("explorer", recipe="pretrain")
    saved, view = SavedAgent(Path("explorer")), make_env(OBSTACLES).reset()
    seven, three = (saved.build(make_env(task)).act(view.clone()).probs for task in (LAVA_TASK, OBSTACLES))
    torch.testing.assert_close(three, seven[:, :3] / seven[:, :3].sum())
    train("run", "--explorer explorer", recipe="transfer", task=OBSTACLES)
    assert "actions differ" in capture_input_error(capsys, f"evaluate --run run --task {LAVA_TASK}")


@pytest.mark.parametrize(
    ("recipe", "extra_flags", "message"),
    [
        ("transfer", "", "--explorer is missing"),
        ("transfer", "--explorer explorer/checkpoints", "not a run directory"),
        ("transfer", "--explorer explorer --task CartPole-v1", "observations or actions differ"),
        ("transfer", "--explorer explorer --task Pendulum-v1", "actions are continuous"),
        ("pretrain", "--reward none", "nothing to learn from"),
        ("pretrain", "--reward time-variant-cbet --time-variant-cbet.rho 2", "rho is 2.0"),
        ("pretrain", "--time-variant-cbet.rho 0.5", "has no effect with --reward cbet"),
        ("pretrain", "--clip-reward True", "ignores the task's reward"),
        ("pretrain", "--cbet.scale 1", "use --weight"),
        ("pretrain", f"--task {LAVA_TASK},{OBSTACLES}", "differ in their observations or actions"),
        ("impala", "--rollouts-per-update 9", "is above --num-envs"),
        ("impala", "--task CartPole-v1 --network.encoder strided", "needs a grid or an image"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(capsys, recipe, extra_flags, message):
    if "--explorer" in extra_flags:
        train("explorer", recipe="pretrain", steps=128)
    assert message in capture_input_error(capsys, make_arguments("run", extra_flags, recipe=recipe))
    assert not Path("run").exists()
