import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from training_helpers import (
    capture_input_error,
    list_checkpoints,
    load_last_checkpoint,
    make_arguments,
    read_json,
    read_metrics,
    read_wandb_history,
    read_wandb_records,
    start_command,
    states_equal,
    train,
    wait_for_step,
)

from tire_torchrl.cli import main

ANNEALING_FLAGS = "--final-weight 0 --final-learning-rate 1e-4 --anneal-steps 20000"


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"))


def edit_config(**settings):
    Path("run/config.json").write_text(json.dumps(read_json("run/config.json") | settings))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("extra_flags", ["", "--network.recurrent True --network.history 8", "--tire.gate embedding"])
def test_resume_on_minigrid_equals_uninterrupted_run(extra_flags):
    train("uninterrupted", f"{ANNEALING_FLAGS} {extra_flags}", steps=768)
    train("resumed", f"{ANNEALING_FLAGS} {extra_flags}", steps=384)
    main(["ppo", "--resume", "resumed", "--steps", "768"])
    assert read_metrics("resumed") == read_metrics("uninterrupted")
    assert states_equal(load_last_checkpoint("resumed"), load_last_checkpoint("uninterrupted"))


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_resume_after_sigkill_equals_uninterrupted_run_and_logs_each_step_once(seconds):
    arguments = make_arguments(
        "killed", f"{ANNEALING_FLAGS} --checkpoint-seconds {seconds}", steps=6144, wandb="offline"
    )
    for step in (1000, 2500):
        with start_command(arguments) as process:
            wait_for_step(process.is_alive, "killed", step)
            process.kill()
        assert process.exitcode == -signal.SIGKILL
        arguments = ["ppo", "--resume", "killed"]
    run_id = read_json("killed/config.json")["id"]
    main(arguments)
    train("uninterrupted", ANNEALING_FLAGS, steps=6144)
    assert read_metrics("killed") == read_metrics("uninterrupted")
    assert states_equal(load_last_checkpoint("killed"), load_last_checkpoint("uninterrupted"))
    steps = [row["_step"] for row in read_wandb_history("killed")]
    assert steps == sorted(set(steps))
    assert steps[-1] == 6144
    assert {record.run.run_id for record in read_wandb_records("killed") if record.HasField("run")} == {run_id}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_training_on_signal_saves_before_exit(capsys, signal_number):
    with start_command(make_arguments("run", steps=10**8, wandb="offline")) as process:
        wait_for_step(process.is_alive, "run", 500)
        assert "another process is training" in capture_input_error(capsys, "ppo --resume run")
        os.killpg(process.pid, signal_number)  # as a terminal or a scheduler does
    stderr = Path("errors.txt").read_text()
    assert process.exitcode == 128 + signal_number
    assert "--resume run" in stderr
    assert "Traceback" not in stderr
    assert (
        load_last_checkpoint("run")["progress"]["step"]
        == read_metrics("run")[-1]["step"]
        == read_json("run/summary.json")["steps"]
    )


def test_resume_with_bom_and_crlf_in_config_succeeds():
    path = train("run") / "config.json"
    path.write_text(path.read_text().replace('"steps": 512', '"steps": 640'), encoding="utf-8-sig", newline="\r\n")
    main("ppo --resume run".split())
    assert read_json("run/summary.json")["steps"] == 640


def test_resume_with_more_steps_keeps_schedules():
    train("run", "--weight 0.5 --final-weight 0.1 --learning-rate 1e-3 --final-learning-rate 1e-4")
    main(["ppo", "--resume", "run", "--steps", "1024"])
    assert [row["bonus/weight"] for row in read_metrics("run")] == pytest.approx([0.4, 0.3, 0.2] + [0.1] * 5)
    assert [row["learning_rate"] for row in read_metrics("run")][4:] == pytest.approx([1e-4] * 4)


def test_resume_without_checkpoint_restarts_run():
    expected = read_metrics(train("run"))
    for path in [*list_checkpoints("run"), Path("run/summary.json")]:
        path.unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    main(["ppo", "--resume", "run"])
    assert read_metrics("run") == expected


class CodeExecutingPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def flip_parameter_bit(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path, "cpu")["agent"]["encoder.weight"].numpy().tobytes()
    content[content.index(weights) + 100] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "empty": lambda path: path.write_bytes(b""),
    "flipped": flip_parameter_bit,
    "code": lambda path: torch.save({"progress": CodeExecutingPickle()}, path),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_with_corrupt_checkpoint_renames_it_and_uses_previous(capsys, corruption):
    expected = read_metrics(train("run", "--checkpoint-seconds 0"))
    newest = list_checkpoints("run")[-1]
    CORRUPTIONS[corruption](newest)
    corrupt_bytes = newest.read_bytes()
    main(["ppo", "--resume", "run"])
    assert f"{newest} is corrupt" in capsys.readouterr().err
    assert read_metrics("run") == expected
    assert newest.with_suffix(".damaged").read_bytes() == corrupt_bytes
    assert not Path("ran").exists()


def test_checkpoint_on_full_disk_keeps_previous_checkpoint(capsys, monkeypatch):
    train("run")
    original_files, fsync = read_files("run/checkpoints"), os.fsync

    def fsync_on_full_disk(descriptor):
        if list(Path("run/checkpoints").glob("*.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_on_full_disk)
    assert "No space left" in capture_input_error(capsys, "ppo --resume run --steps 1024")
    assert read_files("run/checkpoints") == original_files


@pytest.mark.parametrize(
    ("corrupt", "arguments", "message"),
    [
        (None, make_arguments("run"), "already used"),
        (None, "ppo --resume run --gamma 0.5", "--gamma cannot change"),
        (None, "ppo --resume run --steps 100", "below the 512 already taken"),
        (None, "impala --resume run", "resume it with `tire ppo`"),
        (lambda: edit_config(task="MiniGrid-LavaGapS6-v0"), "ppo --resume run", "task in config.json is not what"),
        (lambda: edit_config(num_envs=4), "ppo --resume run", "num_envs in config.json is not what"),
        (lambda: edit_config(gamma="x"), "ppo --resume run", "setting gamma is 'x'"),
        (lambda: edit_config(tire=None), "ppo --resume run", "setting tire is None"),
        (lambda: edit_config(gama=1), "ppo --resume run", "did you mean 'gamma'"),
        (None, "ppo --resume run/checkpoints", "not a run directory"),
        (lambda: list_checkpoints("run")[0].write_bytes(b"x"), "ppo --resume run", "000512.pt is corrupt"),
        (lambda: list_checkpoints("run")[0].unlink(), "ppo --resume run", "lost its checkpoints"),
        (lambda: Path("run/config.json").write_text("{"), "ppo --resume run", "not valid JSON"),
        (lambda: Path("run/config.json").write_text('{"format_version": 9}'), "ppo --resume run", "format_version 9"),
    ],
)
def test_resume_with_invalid_input_raises_and_modifies_no_file(capsys, finished_run, corrupt, arguments, message):
    shutil.copytree(finished_run, "run")
    if corrupt:
        corrupt()
    original_files = read_files("run")
    assert message in capture_input_error(capsys, arguments)
    assert read_files("run") == original_files
