"""Runs with real worker processes and a real local Ray."""

import copy
import os
import signal
import socket
import sys
import threading
import time
from multiprocessing import active_children
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import gymnasium
import psutil
import pytest
import torch
from torch.testing import assert_close
from training_helpers import (
    capture_input_error,
    load_last_checkpoint,
    make_arguments,
    read_json,
    read_metrics,
    states_equal,
    train,
    wait_for_step,
)

from tire_torchrl.cli import main
from tire_torchrl.training.ray_cluster import LOCAL_RAY_ENVIRONMENT, connect_to_ray
from tire_torchrl.training.run import Run

BONUS = "--reward tire+time-variant-cbet+rnd --weight 0.5 --final-weight 0"
SCALING_FLAGS = "--term-scaling standardize none return --standardize True"  # covers every stateful normalizer
CUSTOM_ENV_FLAGS = '--env-kwargs {"max_steps":4} --wrappers worker_wrappers:increment_reward'
WRAPPER_SOURCE = """
from gymnasium.wrappers import TransformReward
def increment_reward(env):
    return TransformReward(env, lambda reward: reward + 1)
"""
REWARD_KEYS = ("intrinsic_reward", "normalized_intrinsic_reward", "reward")


@pytest.fixture
def batch_records(monkeypatch):
    """The initial reward pipeline, then for each batch: the batch, the agent and the pipeline's state."""
    records = []
    iterate_batches = Run.iterate_batches

    def record_batches(run, collector, agent, *arguments, **components):
        records.append(copy.deepcopy(run.reward_pipeline))
        for batch in iterate_batches(run, collector, agent, *arguments, **components):
            weights = copy.deepcopy(run.reward_pipeline.state_dict())
            records.append((batch.clone(), copy.deepcopy(agent), weights))
            yield batch

    monkeypatch.setattr(Run, "iterate_batches", record_batches)
    return records


@pytest.mark.parametrize(
    ("recipe", "extra_flags", "lag"), [("ppo", "", 0), ("impala", "", 1), ("ppo", f"--ray local {CUSTOM_ENV_FLAGS}", 0)]
)
def test_workers_bonus_equals_single_process_bonus(batch_records, monkeypatch, recipe, extra_flags, lag):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("worker_wrappers.py").write_text(WRAPPER_SOURCE)
    programs = set()
    summary = Run.summary

    def record_processes(run):
        programs.update(
            " ".join(process.cmdline()) for process in filter_running(psutil.Process().children(recursive=True))
        )
        return summary(run)

    monkeypatch.setattr(Run, "summary", record_processes)
    train("run", f"{BONUS} {SCALING_FLAGS} --workers 2 {extra_flags}", recipe=recipe)
    reference, *records = batch_records
    assert len(records) == 4
    for index, (batch, _, weights) in enumerate(records):
        for name, weight in weights.items():  # The predictor and its normalizer are updated by the loss.
            if ".distillation." in name:
                reference.load_state_dict({name: weight}, strict=False)
        rollout = batch.select("observation", "panorama", "action", "next")
        rollout["next"] = rollout["next"].select("observation", "panorama", "done", "terminated")
        rollout["next", "reward"] = batch["next", "extrinsic_reward"]
        assert_close(
            reference(rollout)["next"].select(*REWARD_KEYS).to_dict(), batch["next"].select(*REWARD_KEYS).to_dict()
        )
        behavior_policy = records[max(0, index - lag)][1]
        assert_close(behavior_policy.get_dist(batch.clone()).log_prob(batch["action"]), batch["action_log_prob"])
    first = records[0][0]
    assert first.shape == (8, 16)
    assert not torch.equal(first["action"][:4], first["action"][4:])
    assert not torch.equal(first["observation"][:4, 0], first["observation"][4:, 0])
    assert [row["policy/lag"] for row in read_metrics("run")] == [0, *[128 * lag] * 3]
    if extra_flags:
        assert first["next", "extrinsic_reward"].min() == 1
        assert first["next", "done"][:, :4].any(1).all()
        assert any("raylet" in process and "--node_ip_address=127.0.0.1" in process for process in programs)
        assert not any("dashboard.py" in process for process in programs)  # it would query cloud metadata addresses
        assert not [
            process for process in filter_running(psutil.Process().children(recursive=True)) if "ray" in process.name()
        ]


def filter_running(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("recipe", "extra_flags", "task"),
    [
        ("ppo", "--network.recurrent True --network.history 8 --bonus-gamma 0.9", "MiniGrid-LavaGapS5-v0"),
        ("dqn", "", "CartPole-v1"),
    ],
)
def test_resume_with_different_worker_count_continues_training(recipe, extra_flags, task):
    train("run", f"--reward count {extra_flags}", recipe=recipe, task=task, steps=128)
    for steps, workers in ((256, 2), (384, 4), (512, 1)):
        first_checkpoint = load_last_checkpoint("run")
        main(f"{recipe} --resume run --steps {steps} --workers {workers}".split())
        assert not states_equal(first_checkpoint["agent"], load_last_checkpoint("run")["agent"])
    assert [row["step"] for row in read_metrics("run")] == [128, 256, 384, 512]
    assert load_last_checkpoint("run")["shaping"]["bonus.states.step_count"] == 64


def test_asynchronous_workers_same_seed_give_same_metrics():
    assert read_metrics(train("a", "--workers 2", recipe="dqn")) == read_metrics(
        train("b", "--workers 2", recipe="dqn")
    )


def make_failing_env_factory():
    """The env raises at step 40 in workers only, because the learner also steps envs to calibrate coverage."""
    learner_pid = os.getpid()

    class FailingEnv(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 40 and os.getpid() != learner_pid:
                raise RuntimeError("simulator failure")
            return super().step(action)

    return lambda: FailingEnv(gymnasium.make("CartPole-v1").unwrapped)


gymnasium.register("FailingEnv-v0", make_failing_env_factory())


@pytest.mark.parametrize("recipe", ["ppo", "impala"])
def test_worker_exception_is_reported_and_run_is_saved(capsys, recipe):
    fail_and_resume(capsys, recipe)


def fail_and_resume(capsys, recipe, extra_flags=""):
    with pytest.raises(SystemExit, match="2"):
        train("run", f"--workers 2 --reward none {extra_flags}", task="FailingEnv-v0", recipe=recipe)
    line = capsys.readouterr().err.splitlines()[-1]
    assert "simulator failure" in line
    assert "step 256 is saved" in line
    main(f"{recipe} --resume run --ray None".split())
    assert read_json("run/summary.json")["steps"] == 512


HEAD_NODE_SCRIPT = """
import ray
from tire_torchrl.training.ray_cluster import connect_to_ray
with connect_to_ray("local", 2):  # `ray start` would run a server that queries cloud metadata addresses
    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
    print(ray.get(ray.remote(num_cpus=2)(lambda: "free").remote(), timeout=30))
"""


def test_ray_cluster_actor_exception_is_reported_and_cpus_are_released(capsys, monkeypatch):
    # Otherwise Ray replaces 127.0.0.1 with this machine's network address.
    for name, value in LOCAL_RAY_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with Popen([sys.executable, "-c", HEAD_NODE_SCRIPT], stdin=PIPE, stdout=PIPE, text=True) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        assert "has 2 CPUs, but 4 are needed" in capture_input_error(
            capsys, make_arguments("run", f"--ray {address} --workers 4")
        )
        with mock.patch("ray.available_resources", dict), connect_to_ray(address, 2):
            assert "waiting for 2 CPUs" in capsys.readouterr().err
        fail_and_resume(capsys, "impala", f"--ray {address} --workers 1")
        assert head.communicate("\n", timeout=60)[0].split() == ["free"]


@pytest.mark.parametrize(("recipe", "with_unread_message"), [("impala", False), ("ppo", True)])
def test_killed_worker_terminates_other_workers_and_run_resumes(capfd, monkeypatch, recipe, with_unread_message):
    workers = []
    log_losses = Run.log_losses
    threads, others = set(threading.enumerate()), set(active_children())

    def kill_worker(run, history):
        log_losses(run, history)
        if run.step == 256:
            workers.extend(map(psutil.Process, sorted(process.pid for process in set(active_children()) - others)))
            workers[-1].suspend()
            threading.Timer(0.5, workers[-1].kill).start() if with_unread_message else workers[-1].kill()

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(Run, "log_losses", kill_worker)
        train("run", "--workers 2", steps=10**8, recipe=recipe)
    stderr = capfd.readouterr().err
    assert "worker 1 (exit code -9)" in stderr
    assert all(process.daemon for process in set(threading.enumerate()) - threads)  # any other would block the exit
    assert len(workers) == 2
    check_clean_end_and_resume(stderr, workers, recipe)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_terminates_all_processes_and_run_resumes(monkeypatch, signal_number):
    """A new interpreter, whose workers are spawned. A terminal signals the process group; Slurm, W&B's process too."""
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    arguments = make_arguments("run", "--workers 2", steps=10**8, wandb="offline", recipe="impala")
    command = [sys.executable, "-m", "tire_torchrl.cli", *arguments]
    with Path("errors.txt").open("w") as errors, Popen(command, stderr=errors, start_new_session=True) as process:
        wait_for_step(lambda: process.poll() is None, "run", 500)
        children = psutil.Process(process.pid).children(recursive=True)
        assert len([process for process in children if "spawn_main" in " ".join(process.cmdline())]) == 2
        os.killpg(process.pid, signal_number)
        if signal_number == signal.SIGTERM:
            (service,) = [process for process in children if os.getpgid(process.pid) == process.pid]
            service.terminate()
        process.wait(30)
    stderr = Path("errors.txt").read_text()
    assert process.returncode == 128 + signal_number
    assert "a worker failed" not in stderr
    check_clean_end_and_resume(stderr, children)


def check_clean_end_and_resume(stderr, children, recipe="impala"):
    assert "--resume run" in stderr
    assert "Traceback" not in stderr
    deadline = time.monotonic() + 10
    while filter_running(children):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    steps = load_last_checkpoint("run")["progress"]["step"]
    assert steps == read_metrics("run")[-1]["step"]
    main(f"{recipe} --resume run --workers 1 --steps {steps + 128}".split())
    assert read_metrics("run")[-1]["step"] == steps + 128


def test_workers_without_main_guard_are_rejected(capsys, monkeypatch):
    Path("script.py").write_text("main()")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "script.py", raising=False)
    assert "workers import script.py" in capture_input_error(capsys, make_arguments("run", "--workers 2"))
    assert not Path("run").exists()


def test_invalid_worker_settings_are_rejected_before_start(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot reach --ray {address}" in capture_input_error(capsys, make_arguments("run", f"--ray {address}"))
    assert "not HOST:PORT" in capture_input_error(capsys, make_arguments("run", "--ray locale"))
    assert "cannot share --num-envs 8" in capture_input_error(capsys, make_arguments("run", "--workers 3"))
    assert not Path("run").exists()
