"""A report's tables, as rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tire_torchrl.report.comparison import Comparison, RunGroup, find_differing_settings
from tire_torchrl.report.paper_settings import find_paper_differences
from tire_torchrl.report.records import RunRecord
from tire_torchrl.report.statistics import (
    Estimate,
    compute_median_and_range,
    estimate_interquartile_mean,
    estimate_mean,
    estimate_probability_of_improvement,
)
from tire_torchrl.training.results import DEFAULT_SOLVED_SUCCESS_RATE


class Table(NamedTuple):
    caption: str
    rows: list[dict[str, Any]]
    """Each cell is text, an integer or an `Estimate`."""


def build_results_table(comparison: Comparison, threshold: float | None, metrics: Sequence[str]) -> Table:
    """Without `threshold`, only the tasks that are scored by success rate have one."""
    rows = []
    for group in comparison.groups:
        score = comparison.scores[group.task]
        row = {
            "task": group.task,
            "method": group.method,
            "runs": len(group.finished),
            "budget": int(group.runs[0].config["steps"]),
            "score": score,
            "final": estimate_mean(group.get_final_values(score)),
            "mean over training": estimate_mean(group.compute_training_means(score)),
            "unseen levels": estimate_evaluation_metric(group, group.task, score),
        }
        if threshold is not None:
            row |= _build_threshold_cells(group.finished, score, threshold)
        elif "success_rate" in comparison.scores.values():
            runs = group.finished if score == "success_rate" else []
            row |= _build_threshold_cells(runs, score, DEFAULT_SOLVED_SUCCESS_RATE)
        rows.append(row | {f"final {name}": estimate_mean(group.get_final_values(name)) for name in metrics})
    caption = "Means with 95% bootstrap intervals. Steps and seconds are the median and range, at the resolution of "
    return Table(caption + "the logged rows; a run that never reaches the threshold counts as the slowest.", rows)


def _build_threshold_cells(runs: Sequence[RunRecord], score: str, threshold: float) -> dict[str, Any]:
    steps = [run.compute_time_to_threshold(score, threshold) for run in runs]
    seconds = [run.compute_time_to_threshold(score, threshold, "seconds") for run in runs]
    reached_count = int(np.isfinite(steps).sum())
    # A run that stopped below the threshold might have reached it, so the median is unknown.
    if censored_count := sum(run.stopped and step == math.inf for run, step in zip(runs, steps, strict=True)):
        steps = seconds = []
    return {
        f"runs that reach {threshold:g}": reached_count if runs else "",
        f"runs stopped below {threshold:g}": int(censored_count) or "",
        f"steps to {threshold:g}": compute_median_and_range(steps),
        f"seconds to {threshold:g}": compute_median_and_range(seconds),
    }


def build_aggregate_table(comparison: Comparison) -> Table:
    """Returns of different tasks have no common scale, so those tasks enter the probability only."""
    measures = {"final": RunGroup.get_final_values, "mean over training": RunGroup.compute_training_means}
    same_scale = [task for task, score in comparison.scores.items() if score != "return" or len(comparison.scores) == 1]
    rows = []
    for name, measure in measures.items():
        scores: dict[str, dict[str, np.ndarray]] = {method: {} for method in comparison.methods}
        for group in comparison.groups:
            if group.finished:
                scores[group.method][group.task] = measure(group, comparison.scores[group.task])
        baseline = scores[comparison.baseline]
        for method, by_task in scores.items():
            samples = [values for task, values in by_task.items() if task in same_scale]
            shared = [task for task in by_task if task in baseline and method != comparison.baseline]
            row: dict[str, Any] = {"score": name, "method": method, "tasks": str(len(samples))}
            row["interquartile mean"] = estimate_interquartile_mean(samples)
            row["tasks shared"] = str(len(shared) or "")
            row[f"probability of improvement over {comparison.baseline}"] = estimate_probability_of_improvement(
                [by_task[task] for task in shared], [baseline[task] for task in shared]
            )
            rows.append(row)
    return Table("Over tasks, with stratified 95% bootstrap intervals. Plain returns enter the probability only.", rows)


def estimate_evaluation_metric(group: RunGroup, task: str, name: str) -> Estimate:
    """The mean of an entry of `tire evaluate`, if every finished run was evaluated at its last step."""
    return estimate_mean(np.array([entry.get(name) for entry in get_evaluation_entries(group, task)], dtype=float))


def get_evaluation_entries(group: RunGroup, task: str) -> list[dict[str, Any]]:
    entries = [(run.evaluation.get(task, {}), run.summary["steps"]) for run in group.finished]
    return [entry if entry.get("steps") == steps else {} for entry, steps in entries]


def get_evaluated_tasks(groups: Sequence[RunGroup]) -> list[str]:
    return list(dict.fromkeys(task for group in groups for run in group.finished for task in run.evaluation))


def build_evaluations_table(comparison: Comparison) -> Table:
    names = ("episodes", "success_rate", "return", "unique_interactions", "unique_cbet_interactions")
    rows = [
        {"trained on": group.task, "evaluated on": task, "method": group.method}
        | {name: estimate_evaluation_metric(group, task, name) for name in names}
        for group in comparison.groups
        for task in get_evaluated_tasks([group])
    ]
    return Table("From tire evaluate. A cell is empty unless every run was evaluated at its last step.", rows)


def build_settings_table(comparison: Comparison) -> Table:
    keys = find_differing_settings(comparison.records)
    rows = [
        {"task": group.task, "method": group.method} | {key: group.runs[0].settings.get(key, "unset") for key in keys}
        for group in comparison.groups
    ]
    return Table("Every setting that is not the same in all runs.", rows if keys else [])


def build_paper_table(comparison: Comparison) -> Table:
    rows = []
    for group in comparison.groups:
        if (differences := find_paper_differences(group.runs[0])) is not None:
            for setting, (value, paper_value) in (differences or {"no setting differs": ("", "")}).items():
                row = {"setting": setting, "value": value, "paper": paper_value}
                rows.append({"task": group.task, "method": group.method} | row)
    caption = "The settings of each published method that differ from --preset paper in its recipe."
    return Table(f"{caption} docs/paper-presets.md lists how that preset differs from the authors' code.", rows)


def build_runs_table(comparison: Comparison) -> Table:
    rows = [
        {"run": run.name, "task": group.task, "method": group.method, "seed": str(run.config["seed"])}
        | {"steps": (run.metrics.get("step") or [0])[-1], "state": "finished" if run.finished else "unfinished"}
        for group in comparison.groups
        for run in group.runs
    ]
    return Table("Every run.", rows)
