import sys
from pathlib import Path

import psutil
import pytest
from training_helpers import (
    LAVA_TASK,
    SMALL_RUN_FLAGS,
    UPDATE_FLAGS,
    capture_input_error,
    read_json,
    read_metrics,
    read_wandb_records,
    start_command,
    train,
    wait_for_step,
)

from tire_torchrl.cli import main
from tire_torchrl.grid import jobs, launchers

GRID = f"grid ppo --out grid {SMALL_RUN_FLAGS} {UPDATE_FLAGS['ppo']} --wandb disabled --steps 256".split()


@pytest.fixture
def commands(monkeypatch):
    """Record each command, and run it in its job's thread to avoid a process start."""
    recorded = []

    def run(launcher, command, log, **resources):
        recorded.append(command)
        try:
            main(command)
        except SystemExit as stop:
            log.write_text("error: as above\n")
            return stop.code
        return 0

    monkeypatch.setattr(launchers.LocalLauncher, "run", run)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return recorded


def test_grid_rerun_skips_finished_and_resumes_unfinished_runs(commands, capsys):
    arguments = [
        *GRID,
        "--jobs=1",
        "--tasks",
        LAVA_TASK,
        "--rewards",
        "none",
        "tire --tire.kappa=5",
        "--seeds",
        "1",
        "2",
    ]
    main(arguments)
    runs = sorted(path.parent for path in Path("grid").rglob("summary.json"))
    settings = [read_json(run / "config.json") for run in runs]
    assert [(config["reward"], config["seed"]) for config in settings] == [
        ("none", 1),
        ("none", 2),
        ("tire", 1),
        ("tire", 2),
    ]
    assert read_metrics(runs[3]) == read_metrics(train("alone", "--reward tire --tire.kappa=5 --seed 2", steps=256))
    expected_metrics = read_metrics(runs[0])
    for path in [runs[0] / "summary.json", *(runs[0] / "checkpoints").iterdir()]:  # as after an early kill
        path.unlink()
    commands.clear()
    main(arguments)
    assert [command[:3] for command in commands] == [["ppo", "--resume", str(runs[0])]]
    assert read_metrics(runs[0]) == expected_metrics
    for evaluations in (4, 0):
        commands.clear()
        main([*arguments, "--steps", "384", "--evaluate=--episodes 2"])
        assert [command[0] for command in commands] == ["ppo", "evaluate"] * evaluations
    assert {read_json(run / "evaluation.json")[LAVA_TASK]["steps"] for run in runs} == {384}
    with pytest.raises(SystemExit):
        main([*arguments, "--gamma", "0.5"])
    assert capsys.readouterr().out.count("was started with another --gamma") == 4


def test_grid_on_sigterm_saves_current_run_and_starts_no_other():
    run = jobs.get_run_directory(Path("grid"), LAVA_TASK, "episodic-rarity", "1")
    with start_command([*GRID, "--steps=1e8", "--jobs=1", "--tasks", LAVA_TASK]) as process:
        wait_for_step(process.is_alive, run, 500)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert read_json(run / "summary.json")["steps"] == read_metrics(run)[-1]["step"]
    assert list(Path("grid").glob("*/*/seed-*")) == [run]


CRASHING_WRAPPER = """
import os, signal, sys

def crash_on_seed_2(env):
    if "--seed=2" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return env
"""


def test_grid_with_changed_or_crashing_seed_leaves_other_runs_unchanged(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("crashing.py").write_text(CRASHING_WRAPPER)
    wrappers = "--wrappers crashing:crash_on_seed_2"
    arguments = [*GRID, "--tasks", LAVA_TASK, *wrappers.split(), "--evaluate=--episodes 2", "--jobs=2"]
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--seeds", "2", "1"])
    assert "seed-2: FAILED: exit code -9" in capsys.readouterr().out
    main([*arguments, "--seeds", "3", "1", "--out", "other"])
    alone = train("alone", f"--seed 1 {wrappers}", steps=256)
    main(["evaluate", "--run", "alone", "--episodes", "2"])
    for name in ("grid", "other"):
        (run,) = Path(name).glob("*/*/seed-1")
        assert read_metrics(run) == read_metrics(alone)
        assert read_json(run / "evaluation.json") == read_json(alone / "evaluation.json")
    assert read_metrics(run.with_name("seed-3")) != read_metrics(alone)


def test_grid_on_ray_continues_after_failed_run(capsys, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    rewards = ["tire --learning-rate 1e30 --wandb disabled", "none"]
    with pytest.raises(SystemExit, match="2"):
        main([*GRID, "--wandb", "offline", "--seeds", "1", "--rewards", *rewards, "--ray", "local", "--jobs", "2"])
    printed = capsys.readouterr()
    assert "1 of 2 runs failed" in printed.err
    assert "training diverged" in printed.out
    (run,) = (path.parent for path in Path("grid").rglob("summary.json"))
    assert read_json(run / "summary.json")["steps"] == 256
    assert {record.run.run_group for record in read_wandb_records(run) if record.HasField("run")} == {"grid"}


def test_launcher_exit_does_not_stop_finished_commands(monkeypatch):
    launcher, stopped = launchers.Launcher(), []
    monkeypatch.setattr(launcher, "start", lambda command, *_: (lambda: 0, lambda: stopped.append(command)))
    with launcher.stop_on_exit():
        launcher.run(["list"], Path("log"), 1, 0)
    assert not stopped


def test_run_directory_for_distinct_names_is_distinct():
    names = ["a/b", "a_b", "a b", "..", "", "x" * 300, "x" * 301]
    directories = [jobs.get_run_directory(Path("out"), name, name, "1") for name in names]
    assert len(set(directories)) == len(names)
    assert all(len(directory.parts) == 4 and ".." not in directory.parts for directory in directories)


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        (["--rewards", "tire", "tyre"], "did you mean 'tire'"),
        (["--tasks", LAVA_TASK, "MiniGrid-Lava"], "unknown task"),
        (["--rewards", "tire", "none", "--weight", "1"], "--weight has no effect"),
        (["--seeds", "1", "-1"], "seed is -1"),
        (["--seed", "1"], "a grid sets --seed itself"),
        (["--rewards", "tire --label 'a"], "check its quotes"),
        (["--jobs", "0"], "jobs is 0"),
    ],
)
def test_grid_with_invalid_flags_raises_before_any_run(capsys, extra_flags, message):
    assert message in capture_input_error(capsys, [*GRID, *extra_flags])
    assert not Path("grid").exists()
