import sys
from pathlib import Path

import pytest
from training_helpers import LAVA_TASK, SMALL_RUN_FLAGS, UPDATE_FLAGS, capture_input_error, read_json

from tire_torchrl.cli import main

WRITE_AT_EXIT = "import atexit; file = open('unclosed.txt', 'w'); atexit.register(print, 'exit handler', file=file)"


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_grid_runs_copied_recipe_with_its_own_flag(capsys):
    main(["copy", "ppo", "recipes/my_ppo.py"])
    path = Path("recipes/my_ppo.py")
    path.write_text(path.read_text().replace("    epochs: int", "    added: int = 0\n    epochs: int", 1))
    path.write_text(f"{path.read_text()}    {WRITE_AT_EXIT}\n")
    flags = f"{SMALL_RUN_FLAGS} {UPDATE_FLAGS['ppo']} --tasks {LAVA_TASK} --seeds 1 --steps 128 --wandb disabled"
    for _ in range(2):
        main(f"grid {path} --out grid {flags} --added 3".split())
    (config,) = Path("grid").rglob("config.json")
    assert read_json(config)["added"] == 3
    assert Path("unclosed.txt").read_text() == "exit handler\n"
    assert capsys.readouterr().out.endswith("skipped\n")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("missing.py", "does not exist"), ("empty.py", "no function configure"), ("pop", "unknown recipe 'pop'")],
)
def test_grid_invalid_recipe_names_cause(recipe, message, capsys):
    Path("empty.py").touch()
    assert message in capture_input_error(capsys, f"grid {recipe} --out grid")
    assert not Path("grid").exists()
