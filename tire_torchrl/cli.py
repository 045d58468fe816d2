"""The `tire` command. Each subcommand imports what it needs, so that `tire --help` returns immediately."""

import argparse
import atexit
import gc
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module, resources
from pathlib import Path

from tire_torchrl.errors import InputError, check_choice, exit_on_input_error

RECIPES = {
    "ppo": "train PPO with an exploration bonus",
    "dqn": "train DQN with an exploration bonus",
    "sac": "train SAC with an exploration bonus, on continuous actions",
    "impala": "train IMPALA with an exploration bonus",
    "agent57": "train Agent57, or MEME, with an exploration bonus",
    "pretrain": "pre-train an exploration policy on a bonus alone",
    "transfer": "learn a task on top of a frozen exploration policy",
}
COMMANDS = RECIPES | {
    "demo": "solve a maze with TIRE, then plot the run and record a video",
    "evaluate": "evaluate a run's policy on unseen levels",
    "grid": "run a recipe for several tasks, rewards and seeds",
    "run": "run a recipe with flags given as one --method string, as in a W&B sweep",
    "report": "compare runs: one HTML page, with figures and tables",
    "list": "list the recipes, rewards or tasks",
    "copy": "write an editable copy of a recipe",
}


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        lines = "".join(f"\n  {name:10}{description}" for name, description in COMMANDS.items())
        print(f"usage: tire COMMAND [flags]\n{lines}\n\n`tire COMMAND --help` lists a command's flags.")
        return
    # Read when torch loads. By default its idle threads spin for milliseconds, on cores that emulators need.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    with exit_on_input_error():
        check_choice("command", command, COMMANDS)
        if command == "grid" and "torch" not in sys.modules:
            from tire_torchrl.grid.fork_server import start_fork_server

            start_fork_server()  # It loads torch concurrently with this process.
        if command != "copy" and "torch" not in sys.modules:
            _load_torch()
        if command in COMMAND_HANDLERS:
            COMMAND_HANDLERS[command](arguments)
        else:
            import_module(f"tire_torchrl.recipes.{command}").main(arguments)


def _load_torch() -> None:
    """Import torch with the garbage collector off, which otherwise takes seconds at import and again at exit."""
    gc.disable()
    import_module("tire_torchrl.config.run_config")
    gc.freeze()
    gc.enable()
    # Triton, which comes with torch's CUDA builds, prints a page of "leaks" if its objects are never collected.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


def _run_evaluate(argv: Sequence[str]) -> None:
    from tire_torchrl.config.command_line import parse_flags
    from tire_torchrl.evaluation.evaluate import EvaluateConfig, evaluate
    from tire_torchrl.training.process import run_as_command

    config = parse_flags(EvaluateConfig, argv, "evaluate")
    with run_as_command():
        results = evaluate(config)
    for task, result in results.items():
        success = "" if result["success_rate"] is None else f", success {result['success_rate']:.1%}"
        suffix = " with deterministic actions" if config.deterministic else ""
        print(f"{task}: return {result['return']:.3f}{success} over {result['episodes']} episodes{suffix}")
        metric_names = ["return", "success_rate", "unique_interactions"] if "random" in result else []
        for name in (*metric_names, "human_normalized_score", "rooms", "positions"):
            if result.get(name) is not None:
                random = f", random agent {result['random'][name]:8.3f}" if "random" in result else ""
                print(f"  {name:23}{result[name]:8.3f}{random}")
    print(f"written to {config.run / config.output_name}.json")
    if config.video:
        print(f"videos are in {config.run / 'videos'}")


def _run_grid(argv: Sequence[str]) -> None:
    from tire_torchrl.grid.jobs import load_configure, make_parser, plan_jobs, run_grid

    args, shared_flags = make_parser(list(RECIPES)).parse_known_args(argv)
    jobs = plan_jobs(args, shared_flags, load_configure(args.recipe, RECIPES))
    if failure_count := run_grid(args, jobs):
        raise InputError(
            f"{failure_count} of {len(jobs)} runs failed, as listed; fix the cause, and repeat the command"
        )


def _run_method(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tire run", description=COMMANDS["run"], allow_abbrev=False)
    parser.add_argument("--method", required=True, type=shlex.split, help="such as 'agent57 --preset meme'")
    args, shared_flags = parser.parse_known_args(argv)
    check_choice("recipe", next(iter(args.method), ""), RECIPES)
    main([*args.method, *shared_flags])


def _run_report(argv: Sequence[str]) -> None:
    from tire_torchrl.config.command_line import parse_flags
    from tire_torchrl.report.command import ReportConfig, write_report

    page, notes = write_report(parse_flags(ReportConfig, argv, "report"))
    print(*(f"note: {note}" for note in notes), f"written to {page}", sep="\n")


def _run_list(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tire list", description=COMMANDS["list"])
    parser.add_argument("category", nargs="?", choices=["recipes", "rewards", "tasks"], help="default: all three")
    category = parser.parse_args(argv).category
    from tire_torchrl.config.run_config import RunConfig
    from tire_torchrl.envs.tasks import get_registered_tasks

    rewards = {name: reward.description for name, reward in RunConfig().get_reward_configs().items()} | {
        "none": "no bonus"
    }
    tables = {"tasks": dict.fromkeys(sorted(get_registered_tasks()), ""), "recipes": RECIPES, "rewards": rewards}
    for title in [category] if category else tables:
        rows = [f"{name:19}{description}".rstrip() for name, description in tables[title].items()]
        if category:
            print(*rows, sep="\n")
        else:
            print(f"{title}:", *rows, sep="\n  ")


def _run_copy(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tire copy", description=COMMANDS["copy"])
    parser.add_argument("recipe", help=", ".join(RECIPES))
    parser.add_argument("destination", nargs="?", default=".", help="a new file, or a directory")
    args = parser.parse_args(argv)
    check_choice("recipe", args.recipe, RECIPES)
    name = f"{args.recipe}.py"
    path = Path(args.destination)
    path = path / name if path.is_dir() or args.destination.endswith(("/", os.sep)) else path
    if path.exists():
        raise InputError(f"{path} exists already; give another name: tire copy {args.recipe} my_{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((resources.files("tire_torchrl.recipes") / name).read_bytes())
    print(f"wrote {path}; run it with: python {path} --help")


COMMAND_HANDLERS = {
    "evaluate": _run_evaluate,
    "grid": _run_grid,
    "run": _run_method,
    "report": _run_report,
    "list": _run_list,
    "copy": _run_copy,
}

if __name__ == "__main__":
    main()
