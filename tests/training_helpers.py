"""Small training runs, and readers of their output files."""

import dataclasses
import json
import multiprocessing
import os
import struct
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

from tire_torchrl.cli import main
from tire_torchrl.storage.run_directory import RunDirectory

SMALL_RUN_FLAGS = "--num-envs 8 --rollout 16 --network.widths 16 --log-every 128"
UPDATE_FLAGS = {
    "ppo": "--minibatch 64 --epochs 1",
    "dqn": "--minibatch 16 --steps-per-update 32 --learning-starts 0 --replay.size 1000",
    "sac": "--minibatch 16 --steps-per-update 64 --learning-starts 0 --replay.size 1000",
    "agent57": "--minibatch 4 --steps-per-update 64 --learning-starts 0 --replay.size 1000 "
    "--replay.length 6 --replay.period 4 --replay.burn-in 2",
}
LAVA_TASK = "MiniGrid-LavaGapS5-v0"


def make_arguments(out, extra_flags="", task=LAVA_TASK, steps=512, wandb="disabled", recipe="ppo"):
    atari = task.startswith("ALE/")  # an emulator takes a quarter of a second to start
    updates = (
        UPDATE_FLAGS.get(recipe, f"--rollouts-per-update {2 if atari else 4}") + " --num-envs 2 --rollout 64" * atari
    )
    flags = f"--task {task} --steps {steps} --wandb {wandb} --out {out} {extra_flags}"
    return f"{recipe} {SMALL_RUN_FLAGS} {updates} {flags}".split()


def train(out, extra_flags="", **settings):
    main(make_arguments(out, extra_flags, **settings))
    return Path(out)


def capture_input_error(capsys, arguments):
    """Run the command, assert exit code 2, and return its one-line error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split() if isinstance(arguments, str) else arguments)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("run directory")]
    assert exit_info.value.code == 2
    return line


def get_setting_names(config):
    names = set()
    for name, value in vars(config).items():
        names |= {f"{name}.{inner}" for inner in vars(value)} if dataclasses.is_dataclass(value) else {name}
    return names


def read_json(path):
    return json.loads(Path(path).read_text())


def read_metrics(run):
    """The rows, without the timings."""
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


def list_checkpoints(run):
    return sorted(Path(run).glob("checkpoints/*.pt"))


def load_last_checkpoint(run):
    state = torch.load(list_checkpoints(run)[-1], weights_only=True)
    del state["progress"]["seconds"], state["settings"]
    for component in (state["stats"], state["shaping"]):
        for name in [name for name in component if name.endswith("slots")]:
            component[name] = component[name][component[name] != 0]  # Spare capacity is irrelevant.
    return state


def states_equal(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(states_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(states_equal, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def read_wandb_records(run):
    """Every record of the offline files: 32 KiB blocks of `<IHB` frames, after a 7-byte header."""
    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        data = path.read_bytes()
        offset = 7
        message = b""
        while offset + 7 <= len(data):
            if -offset % 32768 in range(1, 7):
                offset += -offset % 32768
                continue
            _, size, kind = struct.unpack_from("<IHB", data, offset)
            message += data[offset + 7 : offset + 7 + size]
            offset += 7 + size
            if kind in (1, 4) and offset <= len(data):  # a complete record, or its last fragment
                yield Record.FromString(message)
                message = b""


def read_wandb_history(run):
    rows = (record.history.item for record in read_wandb_records(run) if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


def _run_command(arguments):
    os.setsid()
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ.pop("WANDB_SERVICE", None)  # pytest's
    main(arguments)


@contextmanager
def start_command(arguments):
    """Run the command in a new process group, with stderr in errors.txt and torch preloaded."""
    process = multiprocessing.Process(target=_run_command, args=[arguments])
    process.start()
    try:
        yield process
        process.join(60)
        assert process.exitcode is not None
    finally:
        process.kill()


def wait_for_step(is_alive, run, step):
    deadline = time.monotonic() + 120
    while max((row["step"] for row in RunDirectory(Path(run)).read_metrics()), default=0) < step:
        assert is_alive(), Path("errors.txt").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)
