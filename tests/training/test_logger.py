"""Runs with W&B's real client and service process. Its server is a mock on loopback."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import wandb
from training_helpers import (
    load_last_checkpoint,
    read_json,
    read_metrics,
    read_wandb_history,
    read_wandb_records,
    states_equal,
    train,
)

from tire_torchrl.cli import main
from tire_torchrl.errors import InputError
from tire_torchrl.recipes import ppo
from tire_torchrl.storage.run_directory import RunDirectory
from tire_torchrl.training.logger import Logger, _get_run_name, resolve_wandb_mode

KEY = {"WANDB_API_KEY": "a" * 40}


class Handler(BaseHTTPRequestHandler):
    """Sends the minimal response that lets a run start and finish, and records the steps of the rows."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rows = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.server.steps += [json.loads(row)["_step"] for row in rows]
        name = (request.get("variables") or {}).get("name")
        run = {"id": "1", "name": name, "project": {"name": "project", "entity": {"name": "entity"}}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"upsertBucket": {"bucket": run}, "createRunFiles": {}}}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.steps = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """W&B in its initial state, with no login, and with this server as its only endpoint."""
    wandb.teardown()
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB") or name == "NETRC"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("W&B hangs"))
    signal.alarm(60)
    yield server
    wandb.teardown()  # as at the exit of a process, which must neither fail nor hang
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    server.stop()


@pytest.fixture
def logged_in(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY["WANDB_API_KEY"])


def read_warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def test_wandb_offline_records_config_and_metrics_rows():
    train("run", steps=2048, wandb="offline")
    rows = read_wandb_history("run")
    assert [row["_step"] for row in rows] == [row["step"] for row in read_metrics("run")]
    expected = read_metrics("run")[-1]
    assert {name: rows[-1].get(name) for name in expected} == expected  # A metric that is None is not sent.
    assert None not in rows[-1].values()
    names = {"return", "success_rate", "coverage", "exploration_efficiency", "bonus/mean", "loss/value"}
    assert names | {"steps_per_second"} <= rows[-1].keys()
    run = next(record.run for record in read_wandb_records("run") if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert config["tire"] == read_json("run/config.json")["tire"]
    assert config["gamma"] == read_json("run/config.json")["gamma"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["offline", "rejected"]),
        (KEY, ["online", "online"]),
        (KEY | {"WANDB_MODE": "offline"}, ["offline", "online"]),
    ],
)
def test_resolve_wandb_mode_follows_login_without_prompt(server, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve_wandb_mode(None) == expected[0]
    if expected[1] == "rejected":
        with pytest.raises(InputError, match="wandb login"):
            resolve_wandb_mode("online")
    else:
        assert resolve_wandb_mode("online") == expected[1]


def test_resolve_wandb_mode_after_online_request_respects_environment(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with pytest.raises(InputError, match="wandb login"):
        resolve_wandb_mode("online")
    assert resolve_wandb_mode(None) == "disabled"


def test_resolve_wandb_mode_with_active_online_run_is_online(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wandb, "run", SimpleNamespace(settings=SimpleNamespace(mode="online")))
        assert resolve_wandb_mode(None) == "online"


def test_wandb_active_run_of_caller_is_unmodified(server):
    with wandb.init(mode="offline", dir=Path("custom").absolute()) as custom:
        train("run", steps=256, wandb="offline")
        custom.log({"custom_metric": 1})
    assert [row["_step"] for row in read_wandb_history("run")] == [128, 256]
    assert [row["custom_metric"] for row in read_wandb_history("custom")] == [1]


@pytest.mark.parametrize(
    ("path", "label", "expected"),
    [
        ("runs/first", None, "first"),
        ("grid/Pong/rnd/seed-2", None, "Pong/rnd/seed-2"),
        ("grid/Pong/rnd_label_frozen-1a2b3c/seed-2", "frozen", "Pong/frozen/seed-2"),
    ],
)
def test_wandb_run_name_in_grid_has_task_method_and_seed(path, label, expected):
    assert _get_run_name(RunDirectory(Path(path)), ppo.PPOConfig(task="Pong", seed=2, label=label)) == expected


def test_wandb_offline_resume_keeps_run_id(server):
    train("run", steps=128, wandb="offline")
    main("ppo --resume run --steps 256".split())
    runs = [record.run for record in read_wandb_records("run") if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert runs[-1].resume
    assert [row["_step"] for row in read_wandb_history("run")] == [128, 256]


def kill_service():
    (service,) = [process for process in psutil.Process().children() if process.name() == "wandb-core"]
    service.kill()
    service.wait()


@pytest.mark.parametrize(
    ("failure", "method_name"), [("server", "log"), ("process", "log"), ("process", "summarize"), ("process", "close")]
)
def test_wandb_outage_preserves_run_and_checkpoints(server, logged_in, monkeypatch, capsys, failure, method_name):
    faults = [server.stop if failure == "server" else kill_service]
    method = getattr(Logger, method_name)

    def inject_failure(logger, *arguments, **keywords):
        if faults and logger.directory.read_metrics():
            faults.pop()()
        method(logger, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Logger, method_name, inject_failure)
        patch.setattr("tire_torchrl.training.logger.FINISH_TIMEOUT", 0.5)
        train("run", "--checkpoint-seconds 1e-9", steps=256, wandb="online")
    (warning,) = read_warnings(capsys)
    (directory,) = Path("run/wandb").absolute().glob("run-*")
    assert ("upload timed out" if failure == "server" else "process failed") in warning
    assert f"`wandb sync --no-skip-online {directory}`" in warning
    assert read_json("run/summary.json")["steps"] == 256

    if failure == "server":
        server.__init__(server.server_port)
    main("ppo --resume run --steps 384".split())
    assert not read_warnings(capsys)
    assert server.steps[-1] == 384
    assert read_metrics("run") == read_metrics(train("reference", steps=384))
    assert states_equal(load_last_checkpoint("run"), load_last_checkpoint("reference"))


def test_wandb_unreachable_at_start_logs_offline_unless_online_is_requested(server, logged_in, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    server.stop()
    train("run", steps=256, wandb="None")
    (warning,) = read_warnings(capsys)
    assert "W&B is offline for this run" in warning
    assert [row["_step"] for row in read_wandb_history("run")] == [128, 256]
    with pytest.raises(SystemExit, match="2"):
        train("requested", steps=128, wandb="online")
    assert "use --wandb disabled" in capsys.readouterr().err.splitlines()[-1]
    train("requested", steps=128)
    assert read_json("requested/summary.json")["steps"] == 128


def test_wandb_project_flag_overrides_environment(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "mazes")
    assert [ppo.configure(flags).wandb_project for flags in ([], ["--wandb-project=custom"])] == ["mazes", "custom"]
