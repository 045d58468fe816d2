import copy
import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from training_helpers import capture_input_error, load_last_checkpoint, read_json, read_metrics, states_equal, train

from tire_torchrl.cli import main
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.report.records import load_records
from tire_torchrl.storage.migrations.conversion import convert_state
from tire_torchrl.storage.migrations.optimizer_names import name_optimizer_state
from tire_torchrl.storage.migrations.versions import FORMAT_VERSION
from tire_torchrl.storage.optimizer_state import NamedOptimizerState
from tire_torchrl.storage.run_directory import RunDirectory

V1_RUNS = Path(__file__).with_name("released") / "v1"


def step_optimizer(optimizer, parameters):
    optimizer.zero_grad()
    sum(parameter.pow(3).sum() for parameter in parameters).backward()
    optimizer.step()


def test_convert_state_renames_in_order_then_converts():
    renames = [(r"^a\.", "b."), (r"^b\.x", "c"), ("obsolete", None)]
    conversions = [lambda state, settings: state | {"d": state["c"] * settings["scale"]}]
    state = {"a.x": 1, "a.y": 2, "obsolete.z": 3}
    assert convert_state(state, {"scale": 5}, renames, conversions) == {"c": 1, "b.y": 2, "d": 5}


def test_v1_optimizer_state_of_split_parameter_continues_training_identically():
    flat, other = torch.randn(6, requires_grad=True), torch.randn(6, requires_grad=True)
    old_optimizer = torch.optim.Adam([flat, other], 0.1)
    step_optimizer(old_optimizer, [flat, other])

    def convert(state):
        weight, bias = state["flat"].split([4, 2])
        return {
            "net.a": state["other"],
            "net.bias": bias,
            "net.weight": weight.view(2, 2),
            "net.frozen": state["frozen"],
        }

    old_state = copy.deepcopy({"frozen": torch.randn(6), "flat": flat.detach(), "other": other.detach()})
    module = torch.nn.ParameterDict({name[4:]: value.clone() for name, value in convert(old_state).items()})
    parameters = [module[name] for name in ("a", "weight", "bias")]
    state = NamedOptimizerState(torch.optim.Adam(parameters), {"net": module})
    old_optimizer_state = copy.deepcopy(old_optimizer.state_dict())
    state.load_state_dict(name_optimizer_state(old_optimizer_state, old_state, convert, state.parameter_names))
    step_optimizer(old_optimizer, [flat, other])
    step_optimizer(state.optimizer, parameters)
    torch.testing.assert_close(torch.cat([each.flatten() for each in parameters]), torch.cat([other, flat]))


def test_optimizer_state_with_reordered_parameters_follows_names():
    module = torch.nn.ParameterDict({"a": torch.randn(3), "b": torch.randn(3)})
    source, destination = (torch.optim.Adam([module[name] for name in order]) for order in ("ab", "ba"))
    step_optimizer(source, module.values())
    state = NamedOptimizerState(source, {"net": module}).state_dict()
    NamedOptimizerState(destination, {"net": module}).load_state_dict(state)
    assert all(states_equal(source.state[each], destination.state[each]) for each in module.values())


def test_v1_config_without_later_settings_gets_released_defaults():
    assert "step_aside" not in read_json(V1_RUNS / "ppo-minigrid/config.json")
    config = RunDirectory(V1_RUNS / "ppo-minigrid").load_header()
    assert config["format_version"] == FORMAT_VERSION
    assert (config["step_aside"], config["solved_entropy"], config["e3b"]["features"]) == (False, None, 128)


def test_v1_run_killed_after_config_rewrite_resumes_identically():
    for name in ("expected", "killed"):
        shutil.copytree(V1_RUNS / "dqn-prioritized", name)
    main("dqn --resume expected --steps 384".split())
    shutil.copy("expected/config.json", "killed/config.json")  # format 2, beside a format-1 checkpoint and shard
    main("dqn --resume killed --steps 256".split())
    main("dqn --resume killed --steps 384".split())  # a format-2 checkpoint, with shards of both formats
    assert {torch.load(path).get("format_version", 1) for path in Path("killed/checkpoints/replay").iterdir()} == {1, 2}
    assert read_metrics("killed") == read_metrics("expected")
    assert states_equal(load_last_checkpoint("killed")["agent"], load_last_checkpoint("expected")["agent"])


def test_v1_agent_with_custom_bonus_loads_without_its_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "storage.released.custom_reward", None)
    assert SavedAgent(V1_RUNS / "ppo-custom").steps == 64


def test_checkpoint_of_newer_format_is_rejected_and_not_renamed(capsys):
    (path,) = RunDirectory(train("run", steps=128)).list_checkpoints()
    torch.save(torch.load(path) | {"format_version": FORMAT_VERSION + 1}, path)
    assert f"{path} has format_version {FORMAT_VERSION + 1}" in capture_input_error(capsys, "ppo --resume run")
    assert path.exists()


@pytest.mark.parametrize("version", [1, FORMAT_VERSION])
def test_config_with_unknown_missing_or_edited_setting_is_rejected(capsys, version):
    shutil.copytree(V1_RUNS / "ppo-icm", "run")
    if version == FORMAT_VERSION:
        main("ppo --resume run".split())
    original = read_json("run/config.json")
    misspelled = {"taks" if name == "task" else name: value for name, value in original.items()}
    cases = [
        (misspelled, "'task'"),
        (original | {"epocs": 1}, "did you mean 'epochs'"),
        (original | {"icm": original["icm"] | {"widht": 1}}, "did you mean 'icm.width'"),
        (original | {"task": "Acrobot-v1"}, "task in config.json is not what"),
        (original | {"icm": {name: value for name, value in original["icm"].items() if name != "width"}}, "icm.width"),
        ({name: value for name, value in original.items() if name != "minibatch"}, "minibatch"),
    ]
    for config, message in cases:
        Path("run/config.json").write_text(json.dumps(config))
        assert message in capture_input_error(capsys, "evaluate --run run")
        assert message in capture_input_error(capsys, "ppo --resume run")


def test_v1_report_data_equals_records_of_its_run_directories():
    from_directories = {record.config["id"]: record for record in load_records([V1_RUNS])[0]}
    from_file, _ = load_records([V1_RUNS / "runs.jsonl"])
    assert len(from_file) == 6
    for record in from_file:
        expected = from_directories[record.config["id"]]
        assert (record.config, record.metrics, record.summary) == (expected.config, expected.metrics, expected.summary)


def test_report_on_both_formats_groups_runs_with_equal_settings():
    for name in ("v1", "v2"):
        shutil.copytree(V1_RUNS / "ppo-minigrid", f"runs/{name}")
    main("ppo --resume runs/v2".split())
    config = read_json("runs/v2/config.json")
    assert config["format_version"] == FORMAT_VERSION
    Path("runs/v2/config.json").write_text(json.dumps(config | {"id": "other", "seed": 1}))
    main("report runs --out out".split())
    with Path("out/report-files/runs.csv").open(encoding="utf-8") as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["tire", "tire"]
