"""Compare logged scores with independent evaluations of the same policy: python tests/benchmarks/episode_metrics.py

Arguments select the tasks whose id contains one of them.
"""

import copy
import functools
import sys
import tempfile
from unittest import mock

import numpy as np
import timing
import torch

from tire_torchrl import make_env
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT
from tire_torchrl.recipes import ppo
from tire_torchrl.training.reporter import Reporter

RUNS = {
    "MiniGrid-FourRooms-v0": "--steps 1e5 --seed 4",
    "MiniGrid-DoorKey-8x8-v0": "--steps 1.5e5 --seed 2",
    "MiniGrid-Unlock-v0": "--steps 1e5",
    "MiniGrid-KeyCorridorS3R2-v0": "--steps 3e5",
    "MiniGrid-LavaCrossingS9N1-v0": "--steps 3e5",
    "MiniGrid-LavaGapS7-v0": "--steps 1.3e6 --num-envs 4096",
    "CliffWalking-v1": "--steps 6e4",
    "CartPole-v1": "--steps 6e4",
    "FrozenLake-v1": "--steps 6e4",
    "Acrobot-v1": "--steps 6e4",
}
EPISODE_COUNTS = {"minigrid": 512, "gymnasium": 100}
MAX_EPISODE_STEPS = 1000
MAX_STANDARD_ERRORS = 3
SEARCH_STEP_RATIO = 1.05


def train_with_snapshots(task, flags):
    """Return the run, its rows, its agent, and the agent's state after each batch, by step."""
    states, agents, report_batch = {}, [], Reporter.report_batch

    def report_and_snapshot(reporter, *arguments):
        report_batch(reporter, *arguments)
        states[reporter.progress.step] = copy.deepcopy(reporter.agent.state_dict())
        agents[:] = [reporter.agent]

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(Reporter, "report_batch", report_and_snapshot):
        run = ppo.train(ppo.configure(f"--task {task} {flags} --out {directory}/run --wandb disabled".split()))
        return run, run.directory.read_metrics(), agents[0], states


@torch.no_grad()
def evaluate_scores(base_env, agent, state):
    """The score of each env's first episode, computed without the product's evaluation code."""
    agent.load_state_dict(state)
    env = agent.add_env_transforms(base_env)
    data = env.reset()
    returns = torch.zeros(env.batch_size)
    is_running = torch.ones(env.batch_size, dtype=torch.bool)
    for _ in range(MAX_EPISODE_STEPS):
        step, data = env.step_and_maybe_reset(agent(data))
        returns += step["next", "reward"].flatten() * is_running
        is_running &= ~step["next", "done"].flatten()
        if not is_running.any():
            break
    return (returns > 0 if base_env.suite == "minigrid" else returns).double().numpy()


def count_standard_errors(mean, episode_count, scores):
    """The distance from the `mean` of `episode_count` episodes to that of `scores`, in standard errors."""
    if mean == scores.mean():
        return 0.0
    std = scores.std(ddof=1)
    if np.isin(scores, (0, 1)).all():
        pooled_rate = (mean * episode_count + scores.sum()) / (episode_count + len(scores))
        std = (pooled_rate * (1 - pooled_rate)) ** 0.5
    return abs(mean - scores.mean()) / (std * (1 / episode_count + 1 / len(scores)) ** 0.5)


def find_first_solved_step(steps, evaluate, target):
    """The first of `steps`, sampled at `SEARCH_STEP_RATIO`, whose evaluation reaches `target`."""
    previous_step = 0
    for step in steps:
        if step >= SEARCH_STEP_RATIO * previous_step or step == steps[-1]:
            previous_step = step
            if evaluate(step).mean() >= target:
                return step
    return None


def measure_task(task, flags):
    run, rows, agent, states = train_with_snapshots(task, flags)
    env = make_env(task, EPISODE_COUNTS[run.task.suite], TRAINING_SEED_LIMIT)
    evaluate = functools.cache(lambda step: evaluate_scores(env, agent, states[step]))
    metric = "success_rate" if run.results.has_success_rate else "frozen/return"
    rows = [row for row in rows if row[metric] is not None]
    if not rows:
        return ["0 of 0", *[""] * 6]
    distances = [count_standard_errors(row[metric], row["frozen/episodes"], evaluate(row["step"])) for row in rows]
    for row, distance in zip(rows, distances, strict=True):
        values = f"{row[metric]:.3g} against {evaluate(row['step']).mean():.3g}"
        print(f"{task} at {row['step']:,}: {values}, {distance:.1f} standard errors", flush=True)
    solved_at_step = run.progress.solved_at_step
    last_step = solved_at_step or run.step
    steps = [step for step in states if last_step / 2 <= step <= (run.step if solved_at_step else last_step)]
    first_step = find_first_solved_step(steps, evaluate, run.results.target_score)
    return [
        f"{sum(distance <= MAX_STANDARD_ERRORS for distance in distances)} of {len(rows)}",
        f"{max(distances):.1f}",
        f"{solved_at_step:,}" if solved_at_step else "none",
        f"{evaluate(solved_at_step).mean():.3g}" if solved_at_step else "",
        f"{first_step:,}" if first_step else "none",
        f"{solved_at_step / first_step - 1:+.0%}" if solved_at_step and first_step else "",
        f"{sum(row['frozen/seconds'] for row in rows):.1f} of {run.progress.seconds:.1f}",
    ]


if __name__ == "__main__":
    print(timing.describe_machine())
    tasks = [task for task in RUNS if any(name in task for name in sys.argv[1:] or [""])]
    timing.print_table(
        "Logged scores against independent evaluations",
        [
            "values that agree",
            "largest distance in standard errors",
            "solved_at_step",
            "independent score there",
            "first step at the target",
            "delay",
            "seconds of evaluation",
        ],
        {task: measure_task(task, RUNS[task]) for task in tasks},
    )
