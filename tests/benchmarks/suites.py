"""Run the commands of docs/suites.md, and check the default bonus on each of their tasks.

    python tests/benchmarks/suites.py [--seed N] [SUBSTRING ...]

Each command trains for one batch, resumes for another, and is evaluated and loaded. A SUBSTRING selects the commands
that contain it. The exit code is 1 if a bonus is nonzero on a fraction of random steps outside `FRACTION_RANGE`.
"""

import argparse
import json
import re
import shlex
import sys
from contextlib import chdir, closing
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tire_torchrl import load_policy, make_env
from tire_torchrl.cli import main as run_tire
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT
from tire_torchrl.novelty.calibration import collect_random_rollouts, copy_calibration

PAGE = Path(__file__).parents[2] / "docs" / "suites.md"
FRACTION_RANGE = (0.02, 0.7)
RANDOM_ENV_COUNT = 4
RANDOM_STEP_COUNT = 1000


def read_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


def run_command(command, seed):
    """Train, resume and evaluate the documented `command`, and return its first `Run`."""
    _, recipe_name, *flags = shlex.split(command)
    recipe = import_module(f"tire_torchrl.recipes.{recipe_name}")
    run = recipe.train(recipe.configure([*flags, "--steps=1", f"--seed={seed}", "--wandb=disabled"]))
    directory = run.directory.path
    run_tire([recipe_name, f"--resume={directory}", f"--steps={2 * run.step}"])
    run_tire(["evaluate", f"--run={directory}", "--episodes=1"])
    (result,) = json.loads((directory / "evaluation.json").read_text()).values()
    assert result["steps"] == 2 * run.step, result
    return run


def compute_nonzero_fraction(calibrated_bonus, env):
    """The fraction of a random policy's steps with a nonzero bonus, from empty counts."""
    bonus = calibrated_bonus.clone()
    bonus.reset_state()
    copy_calibration(calibrated_bonus, bonus)
    batches = collect_random_rollouts(env, RANDOM_STEP_COUNT, TRAINING_SEED_LIMIT)
    return float(torch.cat([bonus(batch)["next", "intrinsic_reward"] for batch in batches], 1).ne(0).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("substrings", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    commands = [line for block in read_blocks("bash") for line in block.splitlines()]
    commands = [command for command in commands if any(substring in command for substring in args.substrings)]
    if not commands:
        parser.error(f"no command in {PAGE} contains one of {args.substrings}")
    fractions = {}
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        for block in read_blocks("python"):  # Each is a module, whose first line has its file name.
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        for command in commands:
            run = run_command(command, args.seed)
            with closing(make_env(run.config.task, RANDOM_ENV_COUNT, **run.config.env_options)) as env:
                assert env.rollout(4, load_policy(run.directory.path))["action"].isfinite().all()
                fractions[run.task.spec.id] = compute_nonzero_fraction(run.reward_pipeline.bonus, env)
    print("| Task | Random steps with a nonzero bonus |\n|---|---|")
    print(*(f"| {task} | {fraction:.0%} |" for task, fraction in fractions.items()), sep="\n")
    low, high = FRACTION_RANGE
    if failed_tasks := [task for task, fraction in fractions.items() if not low <= fraction <= high]:
        sys.exit(f"the fraction is outside {low:.0%} to {high:.0%} on {', '.join(failed_tasks)}")


if __name__ == "__main__":
    main()
