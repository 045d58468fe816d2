"""`Run` at the edges of a loop: failed starts, early exits, env errors and a full disk."""

import errno
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from training_helpers import (
    capture_input_error,
    load_last_checkpoint,
    make_arguments,
    read_json,
    read_metrics,
    states_equal,
    train,
)

from tire_torchrl.agents.actor_critic import ActorCritic
from tire_torchrl.cli import main
from tire_torchrl.recipes import ppo
from tire_torchrl.training.run import Run


def make_env_factory(failing_method, workers_only=False):
    def make():
        def raise_timeout(*_, **__):
            raise TimeoutError

        env = raise_timeout() if failing_method == "make" else gymnasium.make("CartPole-v1").unwrapped
        if not workers_only or multiprocessing.parent_process() is not None:
            setattr(env, failing_method, raise_timeout)
        return env

    return make


for method in ("make", "reset", "step"):
    gymnasium.register(f"TimeoutIn{method.title()}-v0", make_env_factory(method))
gymnasium.register("TimeoutInWorker-v0", make_env_factory("step", workers_only=True))


def test_break_saves_the_last_batch():
    config = ppo.configure(make_arguments("run")[1:])
    with Run(config) as run:
        agent = ActorCritic(run.env, config.network)
        for _ in run.iterate_batches(run.make_collector(agent), agent, torch.optim.Adam(agent.parameters())):
            if run.step == 128:
                break
    assert load_last_checkpoint("run")["progress"]["step"] == read_json("run/summary.json")["steps"] == 256
    assert [row["step"] for row in read_metrics("run")] == [128, 256]


def test_invalid_wandb_project_is_rejected_before_out_exists(capsys):
    arguments = make_arguments("run", "--wandb-project team/mazes", wandb="offline")
    assert "set WANDB_ENTITY" in capture_input_error(capsys, arguments)
    assert not Path("run").exists()


@pytest.mark.parametrize("target", ["run.plot_gates", "logger.wandb.init", "run.Run.update_reward_model"])
@pytest.mark.parametrize("directory_exists", [False, True])
def test_failed_start_leaves_out_as_it_was(target, directory_exists):
    if directory_exists:
        Path("run").mkdir()
    failure = mock.patch(f"tire_torchrl.training.{target}", side_effect=RuntimeError)
    with failure, pytest.raises((RuntimeError, SystemExit)):
        train("run", wandb="offline" if "wandb" in target else "disabled")
    assert list(Path().rglob("*")) == [Path("run")] * directory_exists


def test_failed_resume_keeps_the_run():
    files = set(train("run", steps=128).rglob("*"))
    with mock.patch.object(Run, "update_reward_model", side_effect=RuntimeError), pytest.raises(RuntimeError):
        main("ppo --resume run --steps 256".split())
    assert set(Path("run").rglob("*")) == files


@pytest.mark.parametrize("method", ["Make", "Reset", "Step"])
def test_env_timeout_error_keeps_its_traceback(method):
    with pytest.raises(TimeoutError) as raised:
        train("run", "--reward none", task=f"TimeoutIn{method}-v0")
    assert raised.traceback[-1].name == "raise_timeout"
    assert not Path("run").exists()


def test_env_timeout_error_in_worker_prints_its_traceback(capsys):
    with pytest.raises(SystemExit, match="2"):
        train("run", "--reward none --workers 2", task="TimeoutInWorker-v0")
    assert "in raise_timeout" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
def test_replay_on_disk_reserves_its_blocks(monkeypatch):
    reserved_fractions = []
    memmap = np.memmap

    def record_blocks(file, *arguments, shape):
        mapped = memmap(file, *arguments, shape=shape)
        reserved_fractions.append(512 * os.fstat(file.fileno()).st_blocks / shape)
        return mapped

    monkeypatch.setattr(np, "memmap", record_blocks)
    train("run", "--replay.on-disk True", recipe="dqn", steps=128)
    assert min(reserved_fractions) >= 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
@pytest.mark.parametrize("function", ["posix_fallocate", "fsync"])
def test_full_disk_error_names_the_run_directory(capsys, function):
    with mock.patch.object(os, function, side_effect=OSError(errno.ENOSPC, "No space left on device")):
        line = capture_input_error(capsys, make_arguments("run", "--replay.on-disk True", recipe="dqn"))
    assert "No space left on device: 'run" in line


def test_ray_authentication_error_gives_hint(capsys):
    ray = pytest.importorskip("ray")
    failure = mock.patch.object(ray, "init", side_effect=ray.exceptions.AuthenticationError("invalid token"))
    with socket.create_server(("127.0.0.1", 0)) as server, failure:
        line = capture_input_error(capsys, make_arguments("run", f"--ray 127.0.0.1:{server.getsockname()[1]}"))
    assert "set RAY_AUTH_TOKEN" in line


def test_runs_with_equal_env_seed_share_levels_but_not_parameters():
    flags = ["--seed 1 --env-seed 7", "--seed 2 --env-seed 7", "--seed 2"]
    runs = [train(f"run-{index}", f"{each} --levels 8", steps=1024) for index, each in enumerate(flags)]
    first, second, unshared = map(load_last_checkpoint, runs)
    assert torch.equal(first["env"]["pool.grids"], second["env"]["pool.grids"])
    assert not torch.equal(first["env"]["pool.grids"], unshared["env"]["pool.grids"])
    assert not states_equal(first["agent"], second["agent"])


def test_resume_skips_coverage_calibration_and_keeps_its_result(monkeypatch):
    run = train("run", "--reward none", task="MountainCar-v0", steps=128)
    expected = {name: value for name, value in load_last_checkpoint(run)["stats"].items() if "gate.hasher" in name}
    monkeypatch.setattr("tire_torchrl.transforms.episode_statistics.calibrate_transform", None)
    main(["ppo", "--resume", "run", "--steps", "256"])
    assert expected
    assert states_equal(expected, {name: load_last_checkpoint(run)["stats"][name] for name in expected})
