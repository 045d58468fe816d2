import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from training_helpers import capture_input_error, make_arguments, read_json, read_metrics, train

from tire_torchrl import InputError, load_policy, make_env
from tire_torchrl.cli import main
from tire_torchrl.recipes import ppo
from tire_torchrl.report.comparison import Comparison
from tire_torchrl.report.records import load_records

TASK = "custom_env:Counter-v0"
WRAPPERS = "custom_env:DoubleReward custom_env:repeat_observation"
CUSTOM_FLAGS = f'--env-kwargs {{"length":3}} --wrappers {WRAPPERS}'
CONSTANT_FLAGS = "--reward custom_env:Constant --standardize False"


def test_stored_customization_applies_in_resume_evaluation_and_video():
    bonus_flags = f'{CONSTANT_FLAGS} --reward-kwargs {{"value":7}}'
    train("run", f"{CUSTOM_FLAGS} {bonus_flags} --video-every 128 --evaluate-every 128", task=TASK, steps=128)
    main(["ppo", "--resume", "run", "--steps", "256"])
    metrics = [(row["return"], row["evaluation/return"], row["bonus/mean"]) for row in read_metrics("run")]
    assert metrics == [(6, 6, 7)] * 2
    assert Image.open(max(Path("run/videos").iterdir())).n_frames == 4
    main(["evaluate", "--run", "run", "--episodes", "2"])
    main(["evaluate", "--run", "run", "--episodes", "2", "--env-kwargs", '{"length": 5}', "--video", "True"])
    assert Image.open(next(Path("run/videos").glob("evaluation-*length=5*"))).n_frames == 4 * 6
    env = make_env(TASK, env_kwargs={"length": 3}, wrappers=WRAPPERS.split())
    assert env.rollout(5, load_policy("run"))["next", "reward"].sum() == 6
    returns = {name: result["return"] for name, result in read_json("run/evaluation.json").items()}
    assert returns == {f"Counter-v0 length=3 {WRAPPERS}": 6, f"Counter-v0 length=5 {WRAPPERS}": 10}


def test_workers_apply_kwargs_and_wrappers():
    assert read_metrics(train("run", f"{CUSTOM_FLAGS} --workers 2", task=TASK, steps=128))[0]["return"] == 6


def test_transfer_applies_kwargs_and_wrappers():
    train("explorer", f"{CUSTOM_FLAGS} --reward count", task=TASK, steps=128, recipe="pretrain")
    run = train("run", f"{CUSTOM_FLAGS} --explorer explorer", task=TASK, steps=128, recipe="transfer")
    assert read_metrics(run)[0]["return"] == 6


def test_resume_with_added_env_argument_is_rejected(capsys):
    train("run", steps=128)
    error = capture_input_error(capsys, 'ppo --resume run --env-kwargs {"max_steps":3}')
    assert "--env-kwargs cannot change" in error


def test_report_separates_tasks_by_kwargs_and_methods_by_reward_kwargs():
    for name, length, value in (("a", 3, 1), ("b", 3, 2), ("c", 4, 1)):
        flags = f'{CONSTANT_FLAGS} --env-kwargs {{"length":{length}}} --reward-kwargs {{"value":{value}}}'
        train(f"runs/{name}", flags, task=TASK, steps=128)
    main(["evaluate", "--run", "runs/c", "--episodes", "2"])
    groups = Comparison(load_records([Path("runs")])[0], None).groups
    assert [(group.task, group.method.split()[1]) for group in groups] == [
        ("Counter-v0 length=3", "reward_kwargs.value=1"),
        ("Counter-v0 length=3", "reward_kwargs.value=2"),
        ("Counter-v0 length=4", "reward_kwargs.value=1"),
    ]
    assert groups[2].runs[0].evaluation[groups[2].task]["return"] == 4


def test_module_in_working_directory_is_imported(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("local_wrappers.py").write_text("from custom_env import IncrementReward\n")
    run = train("run", '--env-kwargs {"length":3} --wrappers local_wrappers:IncrementReward', task=TASK, steps=128)
    assert read_metrics(run)[0]["return"] == 6


def test_evaluation_imports_only_configured_modules_and_report_none(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("configured_module", "other_module"):
        Path(f"{name}.py").write_text("from custom_env import IncrementReward\n")
    flags = '--env-kwargs {"length":3} --wrappers configured_module:IncrementReward'
    train("run", flags, task="configured_module:Counter-v0", steps=128)
    del sys.modules["configured_module"]
    Comparison(load_records([Path("run")])[0], None)
    assert "configured_module" not in sys.modules
    main(["evaluate", "--run", "run", "--episodes", "1"])
    assert sys.modules.keys() & {"configured_module", "other_module"} == {"configured_module"}


@pytest.mark.parametrize(
    "flags",
    [
        ["--env-kwargs", '{"a": true, "b": [1, null]}', "--wrappers", "m:A", "m:B"],
        ["--env-kwargs={'a': True, 'b': [1, None]}", "--wrappers=['m:A', 'm:B']"],  # as a W&B sweep passes them
    ],
)
def test_flags_accept_json_and_sweep_literals(flags):
    config = ppo.configure(flags)
    assert (config.env_kwargs, config.wrappers) == ({"a": True, "b": [1, None]}, ("m:A", "m:B"))


@pytest.mark.parametrize("words", [["{length:3}"], ["{length:", "3}"], ["length:3", "b:2"], ["[3]"], ["{3}"], []])
def test_invalid_json_names_flag_and_quoting(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*make_arguments("run"), "--env-kwargs", *words])
    error = " ".join(capsys.readouterr().err.replace("│", " ").split())
    assert "--env-kwargs" in error
    assert "inside single quotes" in error


@pytest.mark.parametrize("value", [object(), float("nan")])
def test_config_with_unstorable_kwargs_raises(value):
    with pytest.raises(InputError, match="cannot store"):
        ppo.PPOConfig(env_kwargs={"a": value})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--wrappers no_such_module:Wrapper", "No module named 'no_such_module'"),
        ("--wrappers custom_env:ReturnFourValues", "returned 4 values; return Gymnasium's five"),
        ('--env-kwargs {"siez":3}', "unexpected keyword argument 'siez'"),
        ('--reward-kwargs {"value":3}', "requires exactly one module:Class"),
        (f'{CONSTANT_FLAGS} --reward-kwargs {{"valeu":3}}', "unexpected keyword argument 'valeu'"),
        (f'{CONSTANT_FLAGS} --reward-kwargs {{"value":"a"}}', "could not convert string to float"),
    ],
)
def test_invalid_customization_names_cause_before_output_exists(flags, message, capsys):
    assert message in capture_input_error(capsys, make_arguments("run", flags))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nundefined_name", "faulty_module.py, line 2: name 'undefined_name' is not defined"),
        ("import no_such_dependency", "faulty_module.py, line 1: No module named 'no_such_dependency'"),
        ("def", "'faulty_module' has a SyntaxError: invalid syntax (faulty_module.py, line 1)"),
    ],
)
def test_module_that_fails_to_import_names_line_before_output_exists(source, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("faulty_module.py").write_text(source)
    assert capture_input_error(capsys, make_arguments("run", "--wrappers faulty_module:Wrapper")).endswith(message)
    assert not Path("run").exists()


def test_video_of_small_float_frames_is_converted_and_enlarged(monkeypatch):
    monkeypatch.setattr("custom_env.Counter.render", lambda _: np.full((10, 10, 3), [1, 0.2, 0]))
    train("run", f"{CUSTOM_FLAGS} --video-every 128", task=TASK, steps=128)
    frame = Image.open(max(Path("run/videos").iterdir())).convert("RGB")
    assert frame.getcolors() == [(160 * 160, (255, 51, 0))]


def test_video_with_failing_renderer_names_cause_before_output_exists(capsys, monkeypatch):
    monkeypatch.setattr("custom_env.Counter.render", mock.Mock(side_effect=RuntimeError("no display")))
    error = capture_input_error(capsys, make_arguments("run", f"{CUSTOM_FLAGS} --video-every 128", TASK))
    assert "cannot render a video frame (RuntimeError: no display)" in error
    assert not Path("run").exists()


def test_grid_with_rejected_kwargs_starts_no_run(capsys):
    assert "'siez'" in capture_input_error(capsys, 'grid ppo --out grid --env-kwargs {"siez":3}')
    assert not Path("grid").exists()
