"""Compare a run's settings with those of its method's paper, which `--preset paper` defines."""

from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from tire_torchrl.config.resolver import resolve_defaults
from tire_torchrl.config.run_config import MUTABLE_ON_RESUME, RunConfig
from tire_torchrl.envs.tasks import EnvSuite, find_tasks
from tire_torchrl.errors import InputError
from tire_torchrl.report.records import RunRecord

# These describe the task or the experiment, not the method.
EXPERIMENT_SETTINGS = MUTABLE_ON_RESUME | {"log_info", "levels", "level_refresh", "noisy_tv", "missions", "explorer"}
UNPUBLISHED_REWARDS = {"episodic-rarity"}


def find_paper_differences(run: RunRecord) -> dict[str, tuple[str, str]] | None:
    """Return the run's value and the paper's for each setting that differs, or None if the method has no paper."""
    reward = run.config["reward"]
    config_class = _find_config_class(run.config["recipe"])
    if config_class is None or reward in UNPUBLISHED_REWARDS:
        return None
    sections = config_class().get_reward_configs().keys()
    if reward not in sections:  # no bonus, a custom one, or an expression
        return None
    overrides = {"preset": "paper", "reward": reward, "steps": run.config["steps"]}
    paper_config = resolve_defaults(config_class, _infer_suite(run), overrides).to_dict() | overrides
    ignored = EXPERIMENT_SETTINGS | {name.replace("-", "_") for name in sections - {reward}}
    if paper_config["anneal_steps"] is None:  # `Run` replaces it with the initial budget
        ignored |= {"anneal_steps"}
    paper_settings = replace(run, config=paper_config).settings
    return {
        name: (value, paper_settings[name])
        for name, value in sorted(run.settings.items())
        if name in paper_settings
        and name.partition(".")[0] not in ignored
        and _normalize_value(value) != _normalize_value(paper_settings[name])
    }


def _find_config_class(recipe: str) -> type[RunConfig] | None:
    """Return None for a user's recipe."""
    module_name = f"tire_torchrl.recipes.{recipe}"
    if not recipe.isidentifier() or find_spec(module_name) is None:
        return None
    classes = (value for value in vars(import_module(module_name)).values() if isinstance(value, type))
    return next((each for each in classes if issubclass(each, RunConfig) and vars(each).get("recipe") == recipe), None)


def _infer_suite(run: RunRecord) -> EnvSuite:
    with suppress(InputError):  # A report does not import the module that registers a custom task.
        return find_tasks(run.task_id, missions=False)[0].suite
    return "gymnasium"


def _normalize_value(text: str) -> str | float:
    """Make 1 equal to 1.0, and a list equal to its tuple."""
    with suppress(ValueError):
        return float(text)
    return text.strip("[](),")
