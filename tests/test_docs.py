import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from tire_torchrl.cli import RECIPES, main
from tire_torchrl.grid.launchers import LocalLauncher

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The commands of suites.md require the `suites` dependency group, so benchmarks/suites.py runs them.
PAGES_WITH_CODE = [page for page in PAGES if "```" in page.read_text() and page.name != "suites.md"]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SMALL_RUN_FLAGS = ["--num-envs=2", "--wandb=disabled"]


def run_command(arguments):
    if arguments[0] == "make":  # a dry run, since it would install and start this suite; its `tire` commands are run
        commands = subprocess.check_output([*arguments, "--dry-run", "--silent"], cwd=ROOT, text=True)
        for command in re.findall(r"^\.venv/bin/tire (.*)", commands, re.MULTILINE):
            run_tire(shlex.split(command))
    elif arguments[:2] == [
        "wandb",
        "sweep",
    ]:  # resources a server; test_sweeps.py runs what its agent would, for these files
        assert ROOT / arguments[2] in set((ROOT / "recipes" / "sweeps").glob("*.yaml"))
    else:
        assert arguments[0] == "tire", "this test cannot run that command yet"
        run_tire(arguments[1:])


def run_tire(arguments):
    """Run a `tire` command for 32 steps, or up to 64 if it resumes."""
    if arguments[0] == "grid":
        with (
            mock.patch.object(LocalLauncher, "run", lambda _, command, log, **resources: main(command)),
            mock.patch("signal.signal"),
        ):
            main([*arguments, *SMALL_RUN_FLAGS, "--steps=32", "--seeds=1", "--jobs=1", "--evaluate=--episodes 1"])
    elif arguments[0] == "evaluate":
        main([*arguments, "--episodes=1"])
    elif "--resume" in arguments:
        main([*arguments, "--steps=64"])
    elif arguments[0] in (*RECIPES, "demo"):
        replay = ["--replay.size=1000"] * (arguments[0] in ("dqn", "agent57"))
        main([*arguments, *replay, *SMALL_RUN_FLAGS, "--steps=32", "--rollout=16"])
    else:
        main(arguments)


def run_job_script(code):
    """Run the script twice, like a requeued job, with a stub `tire` that prints its arguments."""
    script = 'tire() { echo "$@"; }; srun() { "$@"; }\n' + code
    for requeued in (False, True):
        output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"SLURM_JOB_ID": "7"}, text=True)
        assert ("--resume" in output) == requeued
        run_tire([*output.split(), "--workers=1"])


def prepare_page_namespace(monkeypatch):
    """Return the globals that the Python blocks of one page share, and truncate evaluation episodes and videos."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # so that the page's classes can be pickled
    # An untrained agent would run every episode to its step limit.
    monkeypatch.setattr("tire_torchrl.evaluation.evaluate.STEP_LIMIT", 2)
    monkeypatch.setattr("tire_torchrl.evaluation.video.MAX_VIDEO_STEPS", 2)
    return vars(module)


def run_block(language, code, namespace):
    assert language in ("python", "bash", "pycon")
    if language == "pycon":  # A docstring example, which test_api.py runs.
        return
    if file_name := re.match(r"# (\w+\.py)\n", code):  # a module that later blocks import
        Path(file_name[1]).write_text(code)
    elif language == "python":
        exec(code, namespace)
    elif code.startswith("#!"):  # a Slurm job script
        run_job_script(code)
    else:
        for arguments in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
            run_command(arguments)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run(page, monkeypatch):
    namespace = prepare_page_namespace(monkeypatch)
    assert "```" not in CODE_BLOCK.sub("", page.read_text()), "a block that is indented or unclosed would not be run"
    for language, code in CODE_BLOCK.findall(page.read_text()):
        run_block(language, code, namespace)


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_link_and_image_targets_exist():
    broken = []
    for page in PAGES:
        for target in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', CODE_BLOCK.sub("", page.read_text())):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            if not path.exists() or (anchor and anchor not in get_anchors(path)):
                broken.append(f"{page.name}: {target}")
    assert not broken


def test_readme_links_every_page():
    assert not [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in PAGES[0].read_text()]
