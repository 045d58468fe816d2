"""The speedup from workers on a slow env, and the learner's throughput: python tests/benchmarks/workers.py"""

import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice
from statistics import median
from unittest import mock

import timing
import torch
from torchrl.collectors import Collector

from tire_torchrl.agents.actor_critic import ActorCritic
from tire_torchrl.recipes import impala, ppo
from tire_torchrl.training.run import Run
from tire_torchrl.training.workers import Workers

SLOW_TASK = "MiniGrid-MemoryS13-v0"  # on Farama's env, with `--engine-rules False`
TIMED_STEPS = {"MiniGrid-KeyCorridorS3R3-v0": 100_000, SLOW_TASK: 20_000, "ALE/MontezumaRevenge-v5": 3000}


def measure_collection_speed(batches, count):
    started = time.perf_counter()
    with torch.inference_mode():
        steps = sum(batch.numel() for batch in islice(batches, count))
    return steps / (time.perf_counter() - started)


def measure_worker_and_learner_speed(recipe, task, steps):
    """Steps a second of the two phases of a single-process run: collection; and the bonus, learning and logging."""
    durations, rollout = [], Collector.rollout

    def timed(collector):
        started = time.perf_counter()
        batch = rollout(collector)
        durations.append(time.perf_counter() - started)
        return batch

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(Collector, "rollout", timed):
        flags = f"--task {task} --engine-rules False --steps {steps} --wandb disabled --out {directory}"
        run = recipe.train(recipe.configure(flags.split()))
    return run.step / sum(durations), run.step / (run.progress.seconds - sum(durations))


def benchmark_worker_speedup(rollout):
    print(f"collecting {SLOW_TASK} with the bonus, in rollouts of {rollout}")
    with ExitStack() as runs:
        measurements = {}
        for count in (1, 2):
            flags = f"--task {SLOW_TASK} --engine-rules False --workers {count} --rollout {rollout} --wandb disabled"
            run = runs.enter_context(Run(ppo.configure(flags.split())))
            collector = run.make_collector(ActorCritic(run.env, run.config.network))
            if isinstance(collector, Workers):
                collector.start(0)
            measurements[f"--workers {count}"] = partial(measure_collection_speed, iter(collector), 128 // rollout)
            measurements[f"--workers {count}"]()
        one, two = map(median, timing.compare_interleaved(measurements, repeats=3).values())
    print(f"  ratio {two / one:.2f}")


if __name__ == "__main__":
    print(timing.describe_machine())
    for rollout in (16, 64):
        torch.set_num_threads(1)  # a collector's end changes it
        benchmark_worker_speedup(rollout)
    torch.set_num_threads(1)
    print("steps a second on one core: a worker, the learner, workers that it keeps up with")
    for task, steps in TIMED_STEPS.items():
        for name, recipe in {"ppo": ppo, "impala": impala}.items():
            worker, learner = measure_worker_and_learner_speed(recipe, task, steps)
            print(f"  {name:8}{task:30}{worker:10,.0f}{learner:10,.0f}{learner / worker:6.1f}")
