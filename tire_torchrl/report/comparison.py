"""Group runs by method, so that only runs that differ in nothing but their seed are averaged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tire_torchrl.errors import check_choice
from tire_torchrl.report.records import MIN_MEASURED_FRACTION, SCORE_METRICS, RunRecord

CURVE_POINT_COUNT = 100


@dataclass(frozen=True)
class RunGroup:
    """The runs of one method on one task. Statistics are of the finished ones."""

    task: str
    method: str
    runs: list[RunRecord]

    @property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if run.finished]

    def interpolate_curves(self, metric: str, x_metric: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """Return `[point]` positions in the range that all runs measured, and `[run, point]` values, NaN in a gap."""
        series = [run.get_series(metric, x_metric) for run in self.finished]
        measured = [x[np.isfinite(y)] for x, y in series]
        if series and all(map(len, measured)):
            start = max(x[0] for x in measured)
            end = min(x[-1] for x in measured)
            if start <= end:
                points = np.linspace(start, end, CURVE_POINT_COUNT)
                return points, np.stack([np.interp(points, x, y) for x, y in series])
        return np.zeros(0), np.zeros((0, 0))

    def get_final_values(self, metric: str) -> np.ndarray:
        return np.array([run.get_final_value(metric) for run in self.finished])

    def compute_training_means(self, metric: str) -> np.ndarray:
        return np.array([run.compute_training_mean(metric) for run in self.finished])


class Comparison:
    """All runs, grouped. A method is named by its label or reward, and by the settings that distinguish it."""

    def __init__(self, records: Sequence[RunRecord], baseline: str | None) -> None:
        self.records = records
        has_multiple_recipes = len({run.config["recipe"] for run in records}) > 1
        runs_by_name = defaultdict(list)
        for run in records:
            name = run.config.get("label") or f"{run.config['recipe']} " * has_multiple_recipes + run.config["reward"]
            runs_by_name[run.task, name].append(run)
        differing_settings: dict[str, set[str]] = defaultdict(set)
        for (_, name), runs in runs_by_name.items():
            differing_settings[name] |= set(find_differing_settings(runs))
        grouped = defaultdict(list)
        for (task, name), runs in runs_by_name.items():
            for run in runs:
                settings = (f"{key}={run.settings.get(key, 'unset')}" for key in sorted(differing_settings[name]))
                grouped[task, " ".join([name, *settings])].append(run)
        self.split_settings = {name: sorted(keys) for name, keys in differing_settings.items() if keys}
        self.groups = [RunGroup(task, method, runs) for (task, method), runs in grouped.items()]
        self.methods = list(dict.fromkeys(group.method for group in self.groups))
        self.by_task: dict[str, list[RunGroup]] = defaultdict(list)
        for group in self.groups:
            self.by_task[group.task].append(group)
        self.scores = {task: _select_score_metric(groups) for task, groups in self.by_task.items()}
        methods_without_bonus = (group.method for group in self.groups if group.runs[0].config["reward"] == "none")
        self.baseline = baseline or next(methods_without_bonus, self.methods[0])
        check_choice("baseline", self.baseline, self.methods)

    def iterate_notes(self) -> Iterator[str]:
        """Yield a note for each reason why the runs are not directly comparable."""
        if unfinished := [run.name for run in self.records if not run.finished]:
            yield f"Unfinished, so dashed in the figures and excluded from all statistics: {_format_names(unfinished)}."
        for name, keys in self.split_settings.items():
            yield f"Runs of {name} differ in {', '.join(keys)}, and are shown as separate methods."
        for task, groups in self.by_task.items():
            if len(budgets := sorted({run.config["steps"] for group in groups for run in group.runs})) > 1:
                yield f"Budgets on {task} are unequal: {', '.join(f'{steps:,}' for steps in budgets)} steps."
            if missing := sorted(set(self.methods) - {group.method for group in groups if group.finished}):
                yield f"{task} has no finished run of {_format_names(missing)}, so their aggregates cover other tasks."
        for method in self.methods:
            if keys := find_differing_settings([group.runs[0] for group in self.groups if group.method == method]):
                yield f"{method} has other settings on some tasks: {_format_names(keys)}."
        if repeated := [
            f"{group.method} on {group.task}" for group in self.groups if len(_get_seeds(group.runs)) < len(group.runs)
        ]:
            yield f"A seed is repeated, so the intervals are too narrow, in {_format_names(repeated)}."
        if small_groups := [f"{group.method} on {group.task}" for group in self.groups if 0 < len(group.finished) < 3]:
            yield f"Fewer than three finished runs: {_format_names(small_groups)}."
        if any(1 < len(group.finished) < 10 for group in self.groups):
            yield "With fewer than ten runs, bootstrap intervals are too narrow. With three, they are the range."
        if len({run.machine for run in self.records}) > 1:
            yield "Runs differ in --device or --ray, so their seconds are not comparable, though they are averaged."
        if any(run.stopped for run in self.records):
            yield "A run that stopped at its success rate has an earlier final score, so compare its steps instead."
        scored = [(run, self.scores[run.task]) for run in self.records if run.finished]
        if names := [run.name for run, score in scored if np.isnan(run.get_final_value(score))]:
            yield (
                "No final score, because too few episodes had ended or --frozen-evaluation was False; "
                f"use tire evaluate: {_format_names(names)}."
            )
        if names := [run.name for run, score in scored if np.isnan(run.compute_training_mean(score))]:
            yield (
                f"No mean over training, because the score was measured on less than {MIN_MEASURED_FRACTION:.0%} of "
                f"the budget: {_format_names(names)}."
            )
        agent57_runs = (run for run, _ in scored if run.config["recipe"] == "agent57")
        if names := [run.name for run in agent57_runs if not run.has_periodic_evaluation]:
            yield f"Scored by exploring actors, as there is no evaluation/* metric: {_format_names(names)}."


def find_differing_settings(runs: Sequence[RunRecord]) -> list[str]:
    """The settings that are not the same in all these runs."""
    distinct = {tuple(run.settings.items()) for run in runs}
    shared = set.intersection(*map(set, distinct))
    return sorted({name for settings in distinct for name, value in settings if (name, value) not in shared})


def _select_score_metric(groups: Iterable[RunGroup]) -> str:
    """The first of `SCORE_METRICS` that all runs with a score have."""
    runs = [run for group in groups for run in group.runs if any(map(run.has_score, SCORE_METRICS))]
    return next((name for name in SCORE_METRICS if runs and all(run.has_score(name) for run in runs)), "return")


def _get_seeds(runs: Sequence[RunRecord]) -> set[int]:
    return {run.config["seed"] for run in runs}


def _format_names(names: Sequence[str]) -> str:
    return "; ".join(names[:8]) + (f"; and {len(names) - 8} more" if len(names) > 8 else "")
