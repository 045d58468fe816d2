import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
from minigrid.minigrid_env import MiniGridEnv
from PIL import Image
from torchrl.envs import ExplorationType, set_exploration_type
from training_helpers import LAVA_TASK, capture_input_error, list_checkpoints, read_json, read_metrics, train

from tire_torchrl import load_policy, make_env
from tire_torchrl.cli import main
from tire_torchrl.envs.suites import SUITE_DESCRIPTORS
from tire_torchrl.envs.validation import probe_env
from tire_torchrl.recipes import agent57
from tire_torchrl.report.records import load_records

EMPTY_TASK = "MiniGrid-Empty-6x6-v0"


def test_evaluate_minigrid_uses_original_env_and_held_out_seeds(monkeypatch):
    seeds, returns, reset, step = [], {}, MiniGridEnv.reset, MiniGridEnv.step

    def recording_reset(env, *, seed=None, options=None):
        seeds.append(seed)
        env.level = seed
        return reset(env, seed=seed, options=options)

    def recording_step(env, action):
        result = step(env, action)
        returns[env.level] = returns.get(env.level, 0) + result[1]
        return result

    def probe_without_recording(env, task_id):
        """The start-up probe steps a disposable env with random actions, and is not part of the evaluation."""
        with monkeypatch.context() as patch:
            patch.setattr(MiniGridEnv, "step", step)
            return probe_env(env, task_id)

    monkeypatch.setattr("tire_torchrl.envs.gymnasium.probe_env", probe_without_recording)
    monkeypatch.setattr(MiniGridEnv, "reset", recording_reset)
    train("run", steps=2048)
    trained_on, saved = set(seeds), list_checkpoints("run")[-1].read_bytes()
    monkeypatch.setattr(MiniGridEnv, "step", recording_step)
    main(["evaluate", "--run", "run", "--episodes", "60"])
    levels = range(2**30, 2**30 + 60)
    result = read_json("run/evaluation.json")[LAVA_TASK]
    assert len(trained_on) > 8
    assert not trained_on & returns.keys()
    assert result["episodes"] == 60
    assert result["return"] == pytest.approx(sum(returns[level] for level in levels) / 60)
    assert result["success_rate"] == pytest.approx(sum(returns[level] > 0 for level in levels) / 60)
    assert result["success_rate"] > 0
    assert list_checkpoints("run")[-1].read_bytes() == saved


def test_evaluate_repeated_is_deterministic_and_keeps_other_tasks():
    train("run", "--network.recurrent True")
    main(["evaluate", "--run", "run", "--episodes", "5"])
    first = read_json("run/evaluation.json")
    main(["evaluate", "--run", "run", "--episodes", "5", "--task", "MiniGrid-Empty-5x5-v0"])
    assert list(read_json("run/evaluation.json")) == [LAVA_TASK, "MiniGrid-Empty-5x5-v0"]
    main(["evaluate", "--run", "run", "--episodes", "5"])
    assert read_json("run/evaluation.json")[LAVA_TASK] == first[LAVA_TASK]


def test_evaluate_deterministic_is_greedy_and_separate_from_sampled_results(capsys):
    train("run", task="CartPole-v1", steps=128)
    main("evaluate --run run --episodes 1".split())
    sampled = Path("run/evaluation.json").read_text()
    main("evaluate --run run --episodes 1 --deterministic True".split())
    with set_exploration_type(ExplorationType.MODE):
        episode = make_env("CartPole-v1", seed=2**30).rollout(500, load_policy("run"))
    result = read_json("run/evaluation-deterministic.json")["CartPole-v1"]
    assert result["return"] == episode["next", "reward"].sum() != json.loads(sampled)["CartPole-v1"]["return"]
    assert Path("run/evaluation.json").read_text() == sampled
    assert "with deterministic actions" in capsys.readouterr().out
    assert load_records([Path("run")])[0][0].evaluation == json.loads(sampled)


def test_evaluate_video_shows_requested_task_and_action_selection(monkeypatch):
    monkeypatch.setattr("tire_torchrl.evaluation.video.MAX_VIDEO_STEPS", 5)
    train("run", "--network.recurrent True", steps=128)
    for deterministic in (False, True):
        main(
            f"evaluate --run run --episodes 1 --video True --deterministic {deterministic} --task {EMPTY_TASK}".split()
        )
    paths = [Path(f"run/videos/{name}-{EMPTY_TASK}.gif") for name in ("evaluation", "evaluation-deterministic")]
    with Image.open(paths[0]) as video:
        assert video.size == (6 * 32, 6 * 32)
        assert video.n_frames > 1
    assert paths[0].read_bytes() != paths[1].read_bytes()


def test_evaluate_video_without_render_mode_raises_before_writing(capsys, monkeypatch):
    train("run", steps=128)
    monkeypatch.setattr(MiniGridEnv, "metadata", {"render_modes": []})
    assert "no rgb_array render mode" in capture_input_error(capsys, "evaluate --run run --video True")
    assert not Path("run/evaluation.json").exists()


def test_evaluate_pretrain_run_covers_thesis_tasks_and_random_policy(monkeypatch):
    monkeypatch.setattr("tire_torchrl.evaluation.evaluate.STEP_LIMIT", 100)
    train("run", recipe="pretrain", steps=128)
    main("evaluate --run run --episodes 2".split())
    results = read_json("run/evaluation.json")
    assert len(results) == 12
    assert "MiniGrid-MultiRoom-N12-S10-v0" in results
    for task, result in results.items():
        for agent in (result, result["random"]):
            assert len(agent["action_distribution"]) == (3 if "Obstacles" in task else 7)
            assert sum(agent["action_distribution"]) == pytest.approx(1)
            assert (
                agent["unique_interactions"] <= agent["unique_interactions_total"] <= 2 * agent["unique_interactions"]
            )
            assert (agent["unique_agent_interactions"] < agent["unique_interactions"]) == ("Obstacles" in task)
            assert agent["unique_cbet_interactions"] >= agent["unique_agent_interactions"]
    assert results["MiniGrid-LavaCrossingS9N2-v0"]["unique_interactions"] == 0
    assert results["MiniGrid-DoorKey-8x8-v0"]["random"]["unique_interactions"] > 0
    assert results["MiniGrid-DoorKey-8x8-v0"]["random"]["action_distribution"] == pytest.approx([1 / 7] * 7, abs=0.08)


def test_evaluate_task_without_step_limit_is_truncated(monkeypatch):
    monkeypatch.setattr("tire_torchrl.evaluation.evaluate.STEP_LIMIT", 10)  # the goal is 13 steps away
    train("run", task="CliffWalking-v1", steps=128)
    main("evaluate --run run --episodes 2".split())
    assert read_json("run/evaluation.json")["CliffWalking-v1"]["episode_length"] == 10


def test_evaluate_every_logs_evaluation_policy_and_leaves_training_unchanged(monkeypatch):
    monkeypatch.setitem(
        SUITE_DESCRIPTORS, "minigrid", replace(SUITE_DESCRIPTORS["minigrid"], evaluation_episode_count=4)
    )
    rows = read_metrics(train("run", "--evaluate-every 256", recipe="agent57", steps=384))
    expected_rows = read_metrics(train("plain", "--evaluate-every 0", recipe="agent57", steps=384))
    assert [row.get("evaluation/steps") for row in rows] == [None, 256, 384]
    assert [{name: row[name] for name in row if "evaluation/" not in name} for row in rows] == expected_rows
    main("evaluate --run run".split())
    main("agent57 --resume run".split())  # rewrites the summary from the checkpoint
    expected = read_json("run/evaluation.json")[LAVA_TASK]
    for name in ("success_rate", "return", "episode_length"):
        assert read_json("run/summary.json")[f"evaluation/{name}"] == expected[name]


@pytest.mark.parametrize("preset", ["default", "paper", "meme"])
@pytest.mark.parametrize("task", [LAVA_TASK, "Pong", "CartPole-v1"])
def test_evaluate_every_agent57_default_is_at_most_a_tenth_of_the_budget(task, preset):
    config = agent57.configure(["--task", task, "--preset", preset])
    assert 0 < config.evaluate_every <= config.steps / 10


def test_solved_at_step_reward_threshold_applies_to_mean_return(monkeypatch):
    monkeypatch.setattr(gymnasium.spec("CartPole-v1"), "reward_threshold", 12.0)  # a random policy has a mean of 22
    run = train("run", "--stop-at-success 1", task="CartPole-v1", steps=10**4)
    summary = read_json(run / "summary.json")
    assert summary["solved_at_step"] == summary["steps"] < 10**4
    assert summary["frozen/return"] >= 12
    assert summary["success_rate"] is None
    main("report run --out out".split())
    assert "Unfinished" not in Path("out/report.html").read_text()


def test_metrics_cliff_walking_without_finished_episodes_have_reward_per_step():
    (row,) = read_metrics(train("run", task="CliffWalking-v1", steps=128))
    assert (row["return"], row["episodes"]) == (None, 0)
    fall_count = (-128 * row["reward_per_step"] - 128) / 99  # a step costs 1, and a fall costs 100
    assert fall_count == round(fall_count) > 0


def test_summary_four_rooms_early_success_is_not_reported():
    main("ppo --task MiniGrid-FourRooms-v0 --steps 12000 --seed 4 --levels 256 --wandb disabled --out run".split())
    summary = read_json("run/summary.json")
    assert summary["training/success_rate"] is None
    assert summary["success_rate"] == pytest.approx(0.12, abs=0.07)  # three standard errors of 200 episodes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task CartPole-v1", "observations or actions differ"),
        ("--episodes 0", "episodes is 0"),
        ("--run elsewhere", "not a run directory"),
    ],
)
def test_evaluate_invalid_input_raises(capsys, arguments, message):
    train("run", steps=128)
    assert message in capture_input_error(capsys, f"evaluate --run run {arguments}")
