"""The time before and between training: python tests/benchmarks/startup.py [commands] [grid] [levels] [multiroom]

It needs Linux. CPU time includes all descendant processes. A command has one thread unless its row says otherwise.
"""

import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from statistics import median

from timing import describe_machine, print_table, read_metrics

PR_SET_CHILD_SUBREAPER = 36
TIRE = [sys.executable, "-m", "tire_torchrl.cli"]
ONE_BATCH = "--steps 2048 --frozen-evaluation False"
COLUMNS = ["CPU, s", "Wall, s"]
LEVELS_PROGRAM = """
import time
from tire_torchrl import make_env
env = make_env("MiniGrid-KeyCorridorS3R3-v0", 16_384)
start = time.perf_counter(), time.process_time()
env.reset()
env.pool.sample_levels(16_384)
print(time.process_time() - start[1], time.perf_counter() - start[0])
"""


def measure_command(command, cache="", thread_count=1):
    """Return the CPU seconds, the wall seconds and the output of `command`."""
    variables = os.environ | {"TIRE_CACHE_DIR": cache, "OMP_NUM_THREADS": str(thread_count)}
    start_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    start_time = time.perf_counter()
    output = subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stdout
    wall_seconds = time.perf_counter() - start_time
    with suppress(ChildProcessError):
        while True:
            os.wait()  # the fork server and the level workers, which outlive their parent
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(usage[:2]) - sum(start_usage[:2]), wall_seconds, output


def measure_tire(arguments, **options):
    return measure_command([*TIRE, *arguments.split()], **options)[:2]


def format_seconds(values):
    return [f"{value:.1f}" for value in values]


def compute_medians(measurements):
    return format_seconds(map(median, zip(*measurements, strict=True)))


def benchmark_commands():
    commands = {
        "Importing torch and TorchRL's envs": lambda _: measure_command(
            [sys.executable, "-c", "import gc, os; gc.disable(); import torchrl.envs; os._exit(0)"]
        )[:2],
        "`tire ppo`, one batch": lambda index: measure_tire(f"ppo {ONE_BATCH} --out ppo-{index}"),
        "`tire demo --help`": lambda _: measure_tire("demo --help"),
        "`tire ppo --resume`, MountainCar": lambda _: measure_tire("ppo --resume vector"),
    }
    measure_tire(f"ppo --task MountainCar-v0 {ONE_BATCH} --out vector")
    repeats = [[measure(index) for measure in commands.values()] for index in range(3)]
    print_table("Start-up", COLUMNS, dict(zip(commands, map(compute_medians, zip(*repeats)), strict=True)))  # noqa: B905


def benchmark_grid():
    flags = f"{ONE_BATCH} --seeds 1 2 3 4 5 6 7 8 --jobs 1"
    rows = {
        "One `tire ppo`": measure_tire(f"ppo {ONE_BATCH} --out single"),
        "A grid of eight": measure_tire(f"grid ppo {flags} --out grid"),
    }
    print_table("Runs of one batch", COLUMNS, {name: format_seconds(row) for name, row in rows.items()})


def benchmark_levels():
    core_count = len(os.sched_getaffinity(0))
    cases = {
        "Empty cache, one core": ("one-core", 1),
        f"Empty cache, {core_count} cores": ("all-cores", core_count),
        "Repeated": ("all-cores", core_count),
    }
    rows = {}
    for name, (cache, thread_count) in cases.items():
        output = measure_command([sys.executable, "-c", LEVELS_PROGRAM], cache, thread_count)[2]
        rows[name] = format_seconds(map(float, output.split()[-2:]))
    print_table("The first levels and a full pool for 16,384 envs", ["CPU of the main process, s", "Wall, s"], rows)
    flags = "--num-envs 16384 --minibatch 65536 --steps 262144 --frozen-evaluation False --out large"
    print_table("The first row, repeated", COLUMNS, {flags: format_seconds(measure_tire(f"ppo {flags}", cache=cache))})
    print(f"The row's seconds: {read_metrics('large')[0]['seconds']:.1f}")


def benchmark_multiroom():
    flags = "--task MiniGrid-MultiRoom-N12-S10-v0 --stop-at-success 0.95 --seed 1"
    rows = {name: measure_tire(f"ppo {flags} --out {name}", cache="multiroom") for name in ("First", "Repeated")}
    first, repeated = ([(row["step"], row["return"]) for row in read_metrics(name)] for name in rows)
    assert first == repeated
    title = (
        f"MultiRoom-N12-S10, {first[-1][0]:,} steps, {Path('multiroom/levels.sqlite').stat().st_size:,} bytes cached"
    )
    print_table(title, COLUMNS, {name: format_seconds(row) for name, row in rows.items()})


if __name__ == "__main__":
    print(describe_machine())
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans become children, so that their CPU time is counted.
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for section in sys.argv[1:] or ["commands", "grid", "levels", "multiroom"]:
            globals()[f"benchmark_{section}"]()
