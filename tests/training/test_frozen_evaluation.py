import random

import gymnasium
import numpy as np
import pytest
import torch
from training_helpers import LAVA_TASK, capture_input_error, make_arguments, read_json, read_metrics, train

from tire_torchrl import make_env
from tire_torchrl.agents.actor_critic import NetworkConfig
from tire_torchrl.agents.q_network import EVALUATION_EPSILON, QAgent
from tire_torchrl.cli import main
from tire_torchrl.evaluation.episode_sampler import EpisodeSampler
from tire_torchrl.storage.run_directory import is_finished
from tire_torchrl.training.evaluation_schedule import EvaluationSchedule
from tire_torchrl.training.frozen_evaluation import copy_for_evaluation


class SeedDependentEnv(gymnasium.Env):
    """Succeeds in one step on training seeds. On evaluation seeds it fails after `length` steps."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=2):
        self.length = length
        self.is_evaluation = False

    def reset(self, *, seed=None, options=None):
        self.is_evaluation = seed is not None and 2**30 <= seed < 2**31
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        terminated = not self.is_evaluation or self.step_count == self.length
        reward = random.random() + np.random.random()  # from the global generators
        return 0, reward, terminated, False, {"is_success": not self.is_evaluation}


TASK = "SeedDependent-v0"
gymnasium.register(TASK, SeedDependentEnv)


@pytest.fixture
def evaluate_early(monkeypatch):
    monkeypatch.setattr("tire_torchrl.training.evaluation_schedule.FIRST_STEP", 128)


def get_column(run, name):
    return [row[name] for row in read_metrics(run)]


def list_evaluation_steps(distance, cost, last_step):
    schedule = EvaluationSchedule(cost=cost)
    steps = []
    for step in range(1000, last_step + 1, 1000):
        if schedule.is_due(step, distance):
            schedule.step = step
            steps.append(step)
    return steps


def test_success_rate_successful_training_episodes_do_not_solve_or_stop_run():
    train("run", "--reward none --stop-at-success 0.9", task=TASK, steps=384)
    summary = read_json("run/summary.json")
    assert get_column("run", "training/success_rate") == [1, 1, 1]
    assert get_column("run", "success_rate") == [0, 0, 0]
    assert get_column("run", "frozen/episodes") == [32, 32, 104]
    assert (summary["steps"], summary["success_rate"], summary["solved_at_step"]) == (384, 0, None)


@pytest.mark.parametrize(("steps", "expected_episode_count"), [(128, None), (1024, 200)])
def test_summary_run_shorter_than_first_interval_has_final_evaluation(steps, expected_episode_count):
    train("run", "--reward none", task="MiniGrid-Empty-5x5-v0", steps=steps)
    assert read_json("run/summary.json")["frozen/episodes"] == expected_episode_count


def test_success_rate_episodes_that_never_end_give_null(monkeypatch):
    monkeypatch.setattr("tire_torchrl.training.frozen_evaluation.MIN_STEP_LIMIT", 20)
    (row,) = read_metrics(train("run", '--reward none --env-kwargs {"length":-1}', task=TASK, steps=128))
    assert (row["success_rate"], row["frozen/return"], row["frozen/episodes"]) == (None, None, 0)


@pytest.mark.parametrize(
    ("recipe", "task", "flags"),
    [
        ("ppo", TASK, "--reward none"),
        ("ppo", LAVA_TASK, "--network.recurrent True"),
        ("agent57", LAVA_TASK, "--reward none"),
    ],
)
def test_frozen_evaluation_leaves_training_unchanged(evaluate_early, recipe, task, flags):
    settings = {"recipe": recipe, "task": task, "steps": 256}
    rows = read_metrics(train("run", flags, **settings))
    expected_rows = read_metrics(train("plain", f"{flags} --frozen-evaluation False", **settings))
    assert rows[0]["success_rate"] is not None
    null_metrics = dict.fromkeys(("success_rate", "frozen/return", "frozen/episodes"))
    assert [row | null_metrics for row in rows] == expected_rows


def test_frozen_evaluation_extended_run_matches_uninterrupted_run(evaluate_early, monkeypatch):
    monkeypatch.setattr("tire_torchrl.training.evaluation_schedule.NO_PROGRESS_DISTANCE", 0)
    expected_rows = read_metrics(train("full"))
    train("run", steps=256)
    main("ppo --resume run --steps 512".split())
    rows = read_metrics("run")
    assert [row["frozen/episodes"] for row in expected_rows] == [200, None, 200, 200]
    assert expected_rows[1]["success_rate"] is None
    assert rows[1]["frozen/episodes"] == 200
    assert rows[2:] == expected_rows[2:]


def test_stop_at_success_without_frozen_evaluation_is_rejected(capsys):
    arguments = make_arguments("run", "--stop-at-success 0.9 --frozen-evaluation False")
    assert "omit --frozen-evaluation" in capture_input_error(capsys, arguments)


def test_is_finished_interrupted_between_evaluations_is_false():
    settings = {"steps": 1000, "stop_at_success": 0.9}
    summary = {"steps": 500, "solved_at_step": 100, "success_rate": None, "is_solved": False}
    assert not is_finished(settings, summary)
    assert is_finished(settings, summary | {"success_rate": 0.9, "is_solved": True})


@pytest.mark.parametrize("engine", [True, False])
def test_sampler_repeated_calls_match_farama_episodes(engine):
    actions = torch.randint(3, (100, 16), generator=torch.Generator().manual_seed(0))
    expected_returns = []
    for index in range(16):
        farama_env = gymnasium.make("MiniGrid-Empty-Random-5x5-v0")
        farama_env.reset(seed=7 + index)
        steps = (farama_env.step(action) for action in actions[:, index].tolist())
        expected_returns.append(next(step[1] for step in steps if step[2] or step[3]))
    assert 0 < np.count_nonzero(expected_returns) < 16
    env = make_env("MiniGrid-Empty-Random-5x5-v0", 16, engine=engine)
    sampler = EpisodeSampler(env, env)
    for _ in range(2):
        rows = iter(actions)
        episodes = sampler.sample(lambda data, rows=rows: data.set("action", next(rows)), 7, 100, uses_info=False)
        assert episodes.returns.tolist() == pytest.approx(expected_returns)
        assert episodes.successes.tolist() == [value > 0 for value in expected_returns]
        assert episodes.is_done.all()


def test_copy_for_evaluation_sets_epsilon_of_copy_only():
    agent = QAgent(make_env(LAVA_TASK), NetworkConfig())
    agent.set_epsilon(0.5)
    assert copy_for_evaluation(agent).exploration.eps.item() == pytest.approx(EVALUATION_EPSILON)
    assert agent.exploration.eps.item() == 0.5


@pytest.mark.parametrize(
    ("distance", "cost", "last_step", "expected_steps"),
    [
        (1, 50_000, 100_000, [10_000, 30_000, 90_000]),
        (0.5, 50_000, 40_000, [10_000, 15_000, 23_000, 35_000]),
        (0, 50_000, 20_000, [10_000, 12_000, 14_000, 17_000, 20_000]),
        (1, 3000, 100_000, [10_000, 30_000, 60_000, 90_000]),
        (None, 4000, 100_000, [10_000, 50_000, 90_000]),
    ],
)
def test_schedule_interval_follows_distance_and_cost(distance, cost, last_step, expected_steps):
    assert list_evaluation_steps(distance, cost, last_step) == expected_steps


@pytest.mark.parametrize(("training_score", "expected"), [(None, 0.5), (-400, 0.5), (-200, 0.25), (-50, 0)])
def test_schedule_distance_uses_higher_score(training_score, expected):
    assert EvaluationSchedule(score=-300, baseline=-500).compute_distance(-100, training_score) == expected
