"""Run a recipe for every task, reward and seed, and resume the runs that are unfinished."""

import argparse
import dataclasses
import hashlib
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path

import torch

from tire_torchrl.config.run_config import MUTABLE_ON_RESUME, RunConfig, find_changed_settings, to_flag
from tire_torchrl.envs.factory import make_env, resolve_device
from tire_torchrl.errors import InputError, check_choice, check_positive
from tire_torchrl.grid.interleaving_launcher import InterleavingLauncher
from tire_torchrl.grid.launchers import Launcher, LocalLauncher, RayLauncher
from tire_torchrl.storage.run_directory import RunDirectory, is_finished
from tire_torchrl.training import cuda_graphs
from tire_torchrl.training.ray_cluster import connect_to_ray

Configure = Callable[[Sequence[str]], RunConfig]
MAX_INTERLEAVED_RUN_COUNT = 64
RESERVED_FLAGS = ("--task", "--reward", "--seed", "--resume")


@dataclass(frozen=True)
class Job:
    """One run of a grid."""

    recipe: str
    """The name of a `tire` command, or the path of a copied recipe."""
    directory: Path
    flags: list[str]
    config: RunConfig

    def get_pending_commands(self, evaluation_flags: list[str] | None) -> list[list[str]]:
        """Return the `tire` commands that remain to finish and evaluate this run."""
        directory = RunDirectory(self.directory)
        config = self.config
        path = str(self.directory)
        evaluate_commands = [] if evaluation_flags is None else [["evaluate", "--run", path, *evaluation_flags]]
        if not (self.directory / "config.json").exists():
            return [[self.recipe, *self.flags, "--out", path], *evaluate_commands]
        expected = config.to_dict()
        saved = directory.load_config(type(config)).to_dict()
        expected["anneal_steps"] = expected["anneal_steps"] or saved["anneal_steps"]  # `Run` sets the default
        if changed := sorted(find_changed_settings(saved, expected) - MUTABLE_ON_RESUME):
            raise InputError(f"{path} was started with another {to_flag(changed[0])}; choose a new --out, or delete it")
        if not is_finished(expected, directory.read_if_present("summary.json")):
            changes = [f"{to_flag(name)}={expected[name]}" for name in sorted(MUTABLE_ON_RESUME - {"resume"})]
            return [[self.recipe, "--resume", path, *changes], *evaluate_commands]
        is_evaluated = self.evaluation_marker.exists() and self.evaluation_marker.read_text() == repr(evaluation_flags)
        return [] if is_evaluated else evaluate_commands

    @property
    def on_gpu(self) -> bool:
        return self.config.resolved_device.startswith("cuda")

    @property
    def evaluation_marker(self) -> Path:
        """The file with the flags of the evaluation that completed after the run last trained."""
        return self.directory / ".evaluated"


def make_parser(recipes: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tire grid", description=__doc__, allow_abbrev=False)
    parser.epilog = "Any other flag is passed to the recipe. {seed} in a flag is replaced by the run's seed."
    parser.add_argument("recipe", help=f"{', '.join(recipes)}, or a file from `tire copy`")
    parser.add_argument("--out", type=Path, required=True, help="runs go to OUT/TASK/REWARD/seed-N")
    parser.add_argument("--tasks", nargs="+", default=[""], help="default: the recipe's")
    parser.add_argument("--rewards", nargs="+", default=[""], help='each may have flags: "tire --tire.kappa=50"')
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="default: 1 2 3")
    parser.add_argument(
        "--jobs", type=int, help="concurrent runs; default: one per core, or one on a GPU without --capture"
    )
    parser.add_argument("--ray", help="run them on Ray: `local`, or a cluster's HOST:PORT")
    parser.add_argument("--evaluate", nargs="?", const="", metavar="FLAGS", help="then run `tire evaluate FLAGS`")
    return parser


def load_configure(recipe: str, recipes: Collection[str]) -> Configure:
    """Return the `configure` function of a recipe in `recipes`, or of the Python file at the path `recipe`."""
    if not recipe.endswith(".py"):
        check_choice("recipe", recipe, [*recipes, "FILE.py"])
        return import_module(f"tire_torchrl.recipes.{recipe}").configure
    path = Path(recipe).resolve()
    spec = spec_from_file_location("tire_copied_recipe", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"the recipe file {recipe} does not exist; write one with `tire copy`")
    sys.path.insert(0, str(path.parent))  # as `python FILE` does
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "configure"):
        raise InputError(f"{recipe} has no function configure(argv); keep the one that `tire copy` wrote")
    return module.configure


def plan_jobs(args: argparse.Namespace, shared_flags: Sequence[str], configure: Configure) -> list[Job]:
    """Return all jobs, ordered by seed. Raises for an invalid setting in any job, before the first one starts."""

    @cache
    def parse(*flags: str) -> RunConfig:
        config = configure(flags)
        if config.env_kwargs or config.wrappers:  # Only the env can validate these.
            make_env(config.task, len(config.get_tasks()), **config.env_options).close()
        return config

    jobs = []
    for seed, task, method in product(*map(dict.fromkeys, (args.seeds, args.tasks, args.rewards))):
        reward, *reward_flags = _split_flags(method) or [""]
        for word in (*shared_flags, *reward_flags):
            if (name := word.partition("=")[0]) in (*RESERVED_FLAGS, "--out"):
                raise InputError(f"a grid sets {name} itself; use --tasks, --rewards, --seeds and one --out")
        flags = [f"--wandb-group={args.out.resolve().name}", *shared_flags, *reward_flags]
        if task:
            flags.append(f"--task={task}")
        if reward:
            flags.append(f"--reward={reward}")
        flags = [word.replace("{seed}", str(seed)) for word in flags]
        config = dataclasses.replace(parse(*flags), seed=seed)
        config.check()
        directory = get_run_directory(args.out.expanduser(), config.task, method or config.reward, str(seed))
        jobs.append(Job(args.recipe, directory, [*flags, f"--seed={seed}"], config))
    return jobs


def get_run_directory(output_directory: Path, task: str, method: str, seed: str) -> Path:
    return output_directory / _to_directory_name(task) / _to_directory_name(method) / f"seed-{seed}"


def run_grid(args: argparse.Namespace, jobs: Sequence[Job]) -> int:
    """Run `jobs`, and return the number that failed."""
    evaluation_flags = None if args.evaluate is None else _split_flags(args.evaluate)
    worker_count = max(job.config.workers for job in jobs)
    default_job_count = 1 if any(job.on_gpu for job in jobs) else max(1, torch.get_num_threads() // worker_count)
    shared_device = None if args.ray is not None else _find_shared_device(jobs)
    if shared_device is not None:
        default_job_count = min(len(args.seeds), MAX_INTERLEAVED_RUN_COUNT)
    job_count = default_job_count if args.jobs is None else args.jobs
    failure_count = 0
    output = sys.stdout  # An interleaved run replaces it.
    check_positive(jobs=job_count)
    with ExitStack() as exit_stack:
        thread_count = max(1, torch.get_num_threads() // min(job_count, len(jobs)))
        launcher: Launcher = LocalLauncher(thread_count) if args.ray is None else RayLauncher()
        if shared_device is not None:
            launcher = InterleavingLauncher(shared_device)
        if args.ray is not None:
            exit_stack.enter_context(connect_to_ray(args.ray, worker_count * (job_count if args.ray == "local" else 1)))
            job_count = args.jobs or len(jobs)  # Ray queues the tasks that exceed its resources
        pool = exit_stack.enter_context(ThreadPoolExecutor(job_count))
        exit_stack.enter_context(launcher.stop_on_exit())
        pending = {pool.submit(_run_job, job, evaluation_flags, launcher): job for job in jobs}
        for number, future in enumerate(as_completed(pending), 1):
            failure_count += (error := future.exception()) is not None
            outcome = future.result() if error is None else f"FAILED: {error}"
            print(f"[{number}/{len(jobs)}] {pending[future].directory}: {outcome}", file=output, flush=True)
    return failure_count


def _find_shared_device(jobs: Sequence[Job]) -> torch.device | None:
    """Return the GPU on which all `jobs` replay graphs, if they can share a process."""
    for job in jobs:
        config = job.config
        is_captured = config.capture and not (config.compile or config.has_workers or job.recipe.endswith(".py"))
        if not is_captured or not config.get_tasks()[0].descriptor.is_grid_world:  # Other envs need a core each.
            return None
    device, *others = {resolve_device(job.config.resolved_device) for job in jobs}
    return device if not others and cuda_graphs.is_supported(device) else None


def _run_job(job: Job, evaluation_flags: list[str] | None, launcher: Launcher) -> str:
    commands = job.get_pending_commands(evaluation_flags)
    log = job.directory.with_name(f"log-{job.directory.name}.txt").absolute()
    log.parent.mkdir(parents=True, exist_ok=True)
    for command in commands:
        job.evaluation_marker.unlink(missing_ok=True)
        if code := launcher.run(command, log, cpus=job.config.workers, gpus=int(job.on_gpu)):
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"exit code {code}, {last_line}; see {log}")
        if command[0] == "evaluate":
            job.evaluation_marker.write_text(repr(evaluation_flags))
    return "skipped" if not commands else "resumed" if "--resume" in commands[0] else "done"


def _split_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"cannot split {text!r} into flags: {error}; check its quotes") from None


def _to_directory_name(text: str) -> str:
    """Sanitize `text`. If that changes it, append a digest, so that distinct texts get distinct directories."""
    name = re.sub(r"[^\w=+-]+", "_", text).strip("_")[:80]
    return name if name and name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
