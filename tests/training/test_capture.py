"""Graph capture, with real graphs on a GPU and simulated ones on a CPU."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from simulated_graphs import simulate_graphs
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from training_helpers import LAVA_TASK, load_last_checkpoint, make_arguments, read_metrics, train, wait_for_step

from tire_torchrl.cli import main
from tire_torchrl.envs.factory import resolve_device
from tire_torchrl.grid.interleaving_launcher import InterleavingLauncher
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.training import cuda_graphs
from tire_torchrl.training.capture import MAX_TRACE_COUNT, CapturedFunction, HostCallQueue
from tire_torchrl.training.run import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# With these settings, training does not read the episode metrics, which are one batch older under capture.
FLAGS = "--num-envs 8 --rollout 4 --minibatch 16 --log-every 32 --levels 512 --capture True"
FLAGS += " --solved-entropy None --action-floor 0"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulate_graphs(monkeypatch)
    return torch.device(request.param)


@pytest.fixture
def replay_counts(device, monkeypatch):
    """The number of replays of each graph."""
    counts, record_graph = [], cuda_graphs.record_graph

    def record_counted_graph(function, device):
        (replay, output), index = record_graph(function, device), len(counts)
        counts.append(0)

        def replay_and_count():
            counts[index] += 1
            replay()

        return replay_and_count, output

    monkeypatch.setattr(cuda_graphs, "record_graph", record_counted_graph)
    return counts


@pytest.mark.parametrize(
    ("flags", "graph_count"),
    [
        ("--reward tire --final-learning-rate 0.001", 2),
        ("--reward episodic-rarity", 2),
        ("--reward none --network.history 8", 2),
        ("--reward rnd --bonus-gamma 0.99", 3),
    ],
)
def test_ppo_iteration_is_replayed_and_equals_eager(device, replay_counts, capsys, flags, graph_count):
    for name in ("True", "False"):
        train(name, f"{FLAGS} {flags} --device {device} --capture {name}", steps=320)
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert len(replay_counts) == graph_count and min(replay_counts) >= 5
    assert_close(read_metrics("True"), read_metrics("False"), rtol=1e-3, atol=1e-4)
    assert_close(*(load_last_checkpoint(name)["agent"] for name in ("True", "False")), rtol=0, atol=1e-3)


def test_captured_run_resumes_to_same_metrics(device):
    train("uninterrupted", f"{FLAGS} --device {device}", steps=320)
    train("resumed", f"{FLAGS} --device {device}", steps=160)
    main(["ppo", "--resume", "resumed", "--steps", "320"])
    assert_close(read_metrics("resumed")[5:], read_metrics("uninterrupted")[5:], rtol=1e-4, atol=1e-6)


def test_seeds_that_train_together_equal_separate_runs(device, monkeypatch, capsys):
    flags = f"{FLAGS} --device {device} --network.widths 16 --steps 192 --wandb disabled".split()
    seeds, finish_batch = [], Run._finish_batch
    monkeypatch.setattr(
        Run, "_finish_batch", lambda run, batch: seeds.append(run.config.seed) or finish_batch(run, batch)
    )
    main(["grid", "ppo", "--out", "grid", "--tasks", LAVA_TASK, "--seeds", "1", "2", *flags])
    assert seeds[2:8] in ([1, 2] * 3, [2, 1] * 3)
    assert capsys.readouterr().out.count(": done") == 2
    main(["ppo", "--out", "alone", "--task", LAVA_TASK, "--seed", "2", *flags])
    first, second = sorted(Path("grid").glob("*/*/seed-*"))
    assert_close(read_metrics(second), read_metrics("alone"), rtol=1e-4, atol=1e-6)
    assert read_metrics(first) != read_metrics(second)
    assert str(second) in second.with_name("log-seed-2.txt").read_text()


def test_interleaved_run_saves_when_the_grid_stops(device):
    command = make_arguments("run", f"{FLAGS} --device {device}", steps=10**6)
    wait, stop = InterleavingLauncher(resolve_device(device)).start(command, Path("log.txt"), 1, 1)
    with ThreadPoolExecutor(1) as pool:
        exit_code = pool.submit(wait)
        wait_for_step(lambda: not exit_code.done(), "run", 32)
        stop()
    assert exit_code.result() == 128 + signal.SIGTERM
    assert load_last_checkpoint("run")["progress"]["step"] == read_metrics("run")[-1]["step"]


def test_bonus_with_host_reads_runs_eagerly_and_says_so(device, replay_counts, capsys):
    train("run", f"{FLAGS} --device {device} --reward count", steps=320)
    assert "collection runs without a CUDA graph, because it reads a tensor on the host" in capsys.readouterr().err
    assert len(replay_counts) == 1 and read_metrics("run")[-1]["step"] == 320


@pytest.mark.parametrize(
    "flags",
    ["--reward tire --tire.gate embedding --tire.encoder random", "--reward tire+rnd --term-scaling none return"],
)
def test_lazy_modules_are_initialized_under_capture(device, flags):
    for name in ("True", "False"):
        train(name, f"{FLAGS} {flags} --device {device} --capture {name}", steps=256)
    assert_close(read_metrics("True"), read_metrics("False"), rtol=1e-3, atol=1e-4)


class Accumulator(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, device=device))
        self.call_count = 0
        self.reported_sums = []

    def forward(self, data):
        self.total = self.total + data["value"]
        call_on_host(lambda total: self.reported_sums.append(total.sum().item()), self.total)


def call_repeatedly(function, values):
    for value in values:
        function(TensorDict(value=torch.tensor(float(value), device=function.device)))
        function.host_calls.flush()


def test_graph_follows_state_that_is_replaced_or_resized_between_calls(device, replay_counts):
    module = Accumulator(device)
    function = CapturedFunction("sum", module, [module], [], HostCallQueue(device))
    call_repeatedly(function, [1, 2, 3, 4])
    module.total = torch.full((2,), 100.0, device=device)
    call_repeatedly(function, [5])
    module.total = torch.zeros(3, device=device)
    call_repeatedly(function, [6, 7])
    assert module.reported_sums == [2, 6, 12, 20, 210, 18, 39]
    assert replay_counts == [3, 2]


@pytest.mark.parametrize("cause", ["attribute 'call_count'", "operations differ", "on the host"])
def test_function_that_depends_on_python_state_is_not_captured(device, replay_counts, capsys, cause):
    module, factors = Accumulator(device), iter(range(100))

    def accumulate(data):
        module(data)
        if cause == "operations differ":
            module.total * next(factors)
        elif cause == "on the host":
            module.total.sum().item()
        else:
            module.call_count += 1

    call_repeatedly(CapturedFunction("sum", accumulate, [module], [], HostCallQueue(device)), [1] * 9)
    assert module.reported_sums == list(range(2, 20, 2)) and MAX_TRACE_COUNT < 9
    assert not replay_counts and cause in capsys.readouterr().err
