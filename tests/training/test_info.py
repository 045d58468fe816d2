from pathlib import Path

import pytest
from torchrl.envs import check_env_specs
from training_helpers import capture_input_error, make_arguments, read_json, read_metrics, train

from tire_torchrl import make_env
from tire_torchrl.cli import main
from tire_torchrl.report.comparison import Comparison
from tire_torchrl.report.records import load_records

TASK = "custom_env:Counter-v0"
ALTERNATING_FLAGS = '--env-kwargs {"length":4} --wrappers custom_env:ReportSuccess'
EARLY_FLAGS = "--wrappers custom_env:ReportEarlySuccess"


def test_make_env_returns_info_entries():
    options = {"env_kwargs": {"length": 2}, "wrappers": ["custom_env:ReportSuccess"]}
    check_env_specs(make_env(TASK, 2, info_keys=["index"], **options))
    env = make_env(TASK, info_keys=["index", "is_success"], **options)
    steps = env.rollout(4, break_when_any_done=False)["next"][0]
    assert steps["info_success"].flatten().tolist() == [-1, 0, -1, 1]
    assert steps["info_values"].nan_to_num(-1).tolist() == [[1, -1], [2, 0], [1, -1], [2, 1]]


@pytest.mark.parametrize(("recipe", "flags"), [("ppo", "--workers 2"), ("dqn", ""), ("agent57", "")])
def test_info_gives_success_rate_and_logged_means(recipe, flags):
    flags = f"{ALTERNATING_FLAGS} --log-info index --reward none {flags}"
    (row,) = read_metrics(train("run", flags, task=TASK, steps=128, recipe=recipe))
    assert (row["training/success_rate"], row["info/index"], row["final_info/index"]) == (0.5, 2.5, 4)


def test_success_is_read_on_last_step_and_replaces_reward_threshold():
    flags = f'{EARLY_FLAGS} --env-kwargs {{"length":3}} --stop-at-success 0.9'
    train("run", flags, task="custom_env:ThresholdCounter-v0", steps=384)
    main(["ppo", "--resume", "run", "--steps", "512"])
    assert [row["training/success_rate"] for row in read_metrics("run")] == [0] * 4
    assert [row["success_rate"] for row in read_metrics("run")] == [None, None, 0, 0]
    assert list(Comparison(load_records([Path("run")])[0], None).scores.values()) == ["success_rate"]
    for length in (3, 2):
        main(["evaluate", "--run", "run", "--episodes", "2", "--env-kwargs", f'{{"length": {length}}}'])
    assert [result["success_rate"] for result in read_json("run/evaluation.json").values()] == [0, 1]


def test_info_success_stops_run_and_anneals_weight():
    train("run", f'{EARLY_FLAGS} --env-kwargs {{"length":2}} --stop-at-success 0.9 --step-aside True', task=TASK)
    weights = [row["bonus/weight"] for row in read_metrics("run")]
    assert read_json("run/summary.json")["solved_at_step"] == 256
    assert weights[0] > weights[1] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ('--env-kwargs {"length":2} --stop-at-success 0.9', "reported neither info['is_success']"),
        (f"{ALTERNATING_FLAGS} --log-info indx", "had ['index', 'is_success', 'text']"),
        (f"{ALTERNATING_FLAGS} --log-info text", "info['text'] is a str"),
    ],
)
def test_unusable_info_flag_names_cause(flags, message, capsys):
    assert message in capture_input_error(capsys, make_arguments("run", flags, task=TASK))
    assert not Path("run").exists()
