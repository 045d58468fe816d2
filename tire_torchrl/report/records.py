"""Load the data of each run, from its directory or from the runs.jsonl of an earlier report."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tire_torchrl.config.run_config import MUTABLE_ON_RESUME
from tire_torchrl.envs.tasks import find_tasks, format_task_label
from tire_torchrl.errors import InputError
from tire_torchrl.storage.migrations.config import migrate_run_record
from tire_torchrl.storage.run_directory import RunDirectory, is_finished
from tire_torchrl.transforms.episode_window import MIN_EPISODE_COUNT

SCORE_METRICS = ("success_rate", "human_normalized_score", "return")
IGNORED_SETTINGS = MUTABLE_ON_RESUME - {"steps", "stop_at_success", "workers", "compile", "evaluate_every"}
IGNORED_SETTINGS |= {"format_version", "id", "wandb_project", "seed", "task", "env_kwargs", "wrappers"}
REQUIRED_SETTINGS: dict[str, Any] = {
    "task": str,
    "reward": str,
    "recipe": str,
    "id": str,
    "seed": int,
    "steps": int | float,
}
EPISODE_METRICS = {*SCORE_METRICS, "episode_length", "coverage", "exploration_efficiency"}
MIN_MEASURED_FRACTION = 0.9
MIN_WINDOW_SIZE = 100  # episodes in the smallest full window


@dataclass(frozen=True, eq=False)
class RunRecord:
    """One run. `metrics` has a column for each entry of its rows."""

    name: str
    config: dict[str, Any]
    summary: dict[str, Any]
    metrics: dict[str, list[float | None]]
    evaluation: dict[str, dict[str, Any]]

    @cached_property
    def task(self) -> str:
        """The id with the env's arguments and wrappers, which can change its difficulty and its returns."""
        return format_task_label(self.task_id, self.config.get("env_kwargs", {}), self.config.get("wrappers", ()))

    @cached_property
    def task_id(self) -> str:
        """A game's bare name and `module:id` become the id, under which the task is evaluated."""
        name = re.sub(r"[\w.]+:", "", self.config["task"])  # A report imports none of the user's modules.
        with suppress(InputError):
            return name if re.search(r",|-v\d", name) else find_tasks(name)[0].spec.id
        return name

    @property
    def machine(self) -> tuple[str, bool]:
        """The settings that affect only the run's wall time."""
        return str(self.config.get("device")).partition(":")[0], self.config.get("ray") is None

    @cached_property
    def finished(self) -> bool:
        return is_finished(self.config, self.summary) and bool(self.metrics)

    @property
    def stopped(self) -> bool:
        """Whether `stop_at_success` ended the run before its step budget."""
        return self.finished and self.summary["steps"] < self.config["steps"]

    @cached_property
    def settings(self) -> dict[str, str]:
        """The settings that affect learning, by dotted name. The seed is removed, also from paths."""
        seed_suffix = f"seed-{self.config['seed']}"
        config = {name: value for name, value in self.config.items() if name not in IGNORED_SETTINGS}
        flat = {name: str(value) for name, value in _flatten_settings(config)}
        return {
            name: text.removesuffix(seed_suffix) + "seed-*" if text.endswith(seed_suffix) else text
            for name, text in flat.items()
        }

    @property
    def has_periodic_evaluation(self) -> bool:
        """Whether the run logged `evaluation/*` metrics, which then replace those of its training episodes."""
        return "evaluation/episodes" in self.metrics

    def is_evaluated(self, metric: str) -> bool:
        """Whether the curve of `metric` consists of evaluations, so that it has no point in the rows between them."""
        if self.has_periodic_evaluation:
            return metric in EPISODE_METRICS
        return metric == "success_rate" and bool(np.isfinite(self._get_column("frozen/episodes")).any())

    def has_score(self, metric: str) -> bool:
        """Whether a row, or the evaluation on the run's task, has a value of `metric`."""
        spec = gymnasium.registry.get(self.task_id)
        if metric == "success_rate" and spec is not None and spec.reward_threshold is not None:
            # Format 1, whose rows lack `reward_per_step`, applied this threshold on the mean return to each episode.
            return "reward_per_step" in self.metrics and bool(np.isfinite(self._get_column(metric)).any())
        values = [*self.metrics.get(metric, ()), self.evaluation.get(self.task, {}).get(metric)]
        return any(value is not None for value in values + self.metrics.get(f"evaluation/{metric}", []))

    def get_series(
        self, metric: str, x_metric: str = "step", min_episodes: int = MIN_EPISODE_COUNT
    ) -> tuple[np.ndarray, np.ndarray]:
        """The points of a curve. An episode metric is NaN where it is null or has fewer than `min_episodes`."""
        x = self._get_column(x_metric)
        if metric in EPISODE_METRICS and not self.has_periodic_evaluation:
            y = np.where(self._get_column("episodes") >= min_episodes, self._get_column(metric), np.nan)
            if not self.is_evaluated(metric):
                return x, y
            has_evaluation = np.isfinite(self._get_column("frozen/episodes"))
            is_point = has_evaluation | np.isfinite(y)  # A resumed format-1 run starts with training episodes.
            is_point[-1] = True
            return x[is_point], np.where(has_evaluation, self._get_column(metric), y)[is_point]
        y = self._get_column(f"evaluation/{metric}" if metric in EPISODE_METRICS else metric)
        return x[np.isfinite(y)], y[np.isfinite(y)]

    def _get_column(self, metric: str) -> np.ndarray:
        return np.array(self.metrics.get(metric) or [None] * len(self.metrics.get("step", ())), dtype=float)

    def get_final_value(self, metric: str) -> float:
        """The last point of the curve, which is NaN if the last row has no estimate."""
        values = self.get_series(metric)[1]
        return values[-1] if len(values) else np.nan

    def compute_training_mean(self, metric: str) -> float:
        """The mean of the curve where it is measured; NaN if that is less than `MIN_MEASURED_FRACTION` of `steps`."""
        x, y = self.get_series(metric)
        heights = (y[:-1] + y[1:]) / 2
        widths = np.diff(x) * np.isfinite(heights)
        if widths.sum() < MIN_MEASURED_FRACTION * self.config["steps"]:
            return np.nan
        return np.nansum(heights * widths) / widths.sum()

    def compute_time_to_threshold(self, metric: str, threshold: float, x_metric: str = "step") -> float:
        """When an evaluation, a full window or `confirmed/{metric}` first reached `threshold`; infinite if never."""
        sizes = self.metrics["episodes"] + self.metrics.get("max_episodes", [])
        window = max(MIN_WINDOW_SIZE, *(size or 0 for size in sizes))
        x, y = self.get_series(metric, x_metric, min_episodes=int(window))
        if metric in EPISODE_METRICS and not self.is_evaluated(metric):
            y = np.fmax(y, self._get_column(f"confirmed/{metric}"))
        return x[y >= threshold].min(initial=np.inf)


def _flatten_settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def load_records(paths: Sequence[Path]) -> tuple[list[RunRecord], list[str]]:
    """The runs, each once, and a note on each directory that could not be read."""
    records_by_id: dict[str, RunRecord] = {}
    notes = []
    for path in map(Path.expanduser, paths):
        if path.is_file():
            records = _load_records_file(path)
        else:
            directories, records = list(_find_run_directories(path)), []
            if not directories:
                raise InputError(f"{path} holds no run: there is no config.json in or under it; give a run's --out")
            for directory in directories:
                name = Path(path.resolve().name, directory.relative_to(path)).as_posix()
                try:
                    records.append(_load_directory(RunDirectory(directory), name))
                except (InputError, OSError) as error:
                    notes.append(f"{name} is left out: {error}")
        for record in records:  # a copy of a run has its id; keep the one with the most steps
            earlier = records_by_id.setdefault(record.config["id"], record)
            records_by_id[record.config["id"]] = max(earlier, record, key=lambda each: each.summary.get("steps", 0))
    if not records_by_id:
        raise InputError(notes[0] if notes else "there are no runs to compare; give their directories")
    return list(records_by_id.values()), notes


def _find_run_directories(path: Path) -> Iterator[Path]:
    seen = set()
    for directory, subdirectories, files in os.walk(path, followlinks=True):
        subdirectories.sort()
        if (real := Path(directory).resolve()) in seen:
            subdirectories.clear()
        elif "config.json" in files:
            subdirectories.clear()
            yield Path(directory)
        seen.add(real)


def _load_directory(directory: RunDirectory, name: str) -> RunRecord:
    config = directory.load_header()
    # The summary is read first, since a run in progress writes it after the rows.
    summary, evaluation = map(directory.read_if_present, ("summary.json", "evaluation.json"))
    rows = directory.read_metrics()
    _validate_record(RunRecord(name, config, summary, {}, evaluation))
    last_step = rows[-1]["step"] if rows else 0
    if is_finished(config, summary) and last_step < summary["steps"]:
        if not rows or last_step // config["log_every"] < summary["steps"] // config["log_every"]:
            raise InputError(f"{directory.metrics} is truncated: it ends at step {last_step} of {summary['steps']}")
        # Only the final row is missing, and the summary has its episode metrics.
        rows.append({key: summary.get(key) for key in rows[-1]} | {"step": summary["steps"]})
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [_round_value(row.get(key)) for row in rows] for key in keys}
    return _validate_record(RunRecord(name, config, summary, columns, evaluation))


def _round_value(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value if isinstance(value, int) else None


def _load_records_file(path: Path) -> list[RunRecord]:
    try:
        return [
            _validate_record(RunRecord(**migrate_run_record(json.loads(line), path)))
            for line in path.read_bytes().splitlines()
            if line.strip()
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not the runs.jsonl of a report ({error}); give that, or a run directory") from None


def _validate_record(record: RunRecord) -> RunRecord:
    missing = REQUIRED_SETTINGS.keys() - set(record.config)
    missing |= {"step", "seconds", "episodes"} - set(record.metrics) if record.metrics else set()
    if missing:
        raise InputError(f"it has no {min(missing)}; restore that")
    for name, expected_type in REQUIRED_SETTINGS.items():
        if not isinstance(record.config[name], expected_type):
            raise InputError(f"its {name} is {record.config[name]!r}, which has the wrong type; repair config.json")
    if record.config.get("label") is not None:
        record.config["label"] = str(record.config["label"])
    return record
