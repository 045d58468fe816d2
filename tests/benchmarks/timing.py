"""Timing and table helpers for the benchmarks."""

import json
import os
import statistics
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tabulate import tabulate

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TQDM_DISABLE="1")  # before tqdm loads
os.environ.update(WANDB_X_DISABLE_MACHINE_INFO="true", WANDB_X_DISABLE_STATS="true")  # see conftest.py
os.environ.update(TIRE_CACHE_DIR="")  # Levels of an earlier measurement must not speed up a later one.


def describe_machine():
    import torch

    cpu = torch.cpu.get_capabilities()
    return f"{cpu['cpu_name']}, {os.cpu_count()} cores, torch {torch.__version__}"


def measure_seconds(function, *arguments, **kwargs):
    started = time.perf_counter()
    function(*arguments, **kwargs)
    return time.perf_counter() - started


@contextmanager
def record_call_durations(owner, method):
    """Yield a list that receives the duration, in seconds, of each call of `owner.method`."""
    durations, function = [], getattr(owner, method)

    def call_and_record(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - started)
        return result

    with mock.patch.object(owner, method, call_and_record):
        yield durations


def read_metrics(directory):
    return list(map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines()))


def compute_steps_per_second(first, last):
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def print_table(title, columns, rows):
    """Print `rows`, a dict of cells by row name, as a Markdown table."""
    cells = [[name, *row] for name, row in rows.items()]
    print(f"\n{title}\n\n{tabulate(cells, ['', *columns], 'github', disable_numparse=True)}", flush=True)


def compare_interleaved(measurements, repeats=3, unit="steps/s"):
    """Interleave `repeats` calls of each measurement, so that drift in the machine's speed affects all equally."""
    results = {name: [] for name in measurements}
    for _ in range(repeats):
        for name, measure in measurements.items():
            results[name].append(measure())
    for name, values in results.items():
        print(f"  {name:48} {statistics.median(values):12,.0f} {unit} ({min(values):,.0f} to {max(values):,.0f})")
    return results
