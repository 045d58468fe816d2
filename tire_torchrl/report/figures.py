"""A report's figures."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from tire_torchrl.report.comparison import Comparison, RunGroup
from tire_torchrl.report.labels import Labels
from tire_torchrl.report.statistics import estimate_mean
from tire_torchrl.report.tables import estimate_evaluation_metric, get_evaluated_tasks, get_evaluation_entries

COLORS = [matplotlib.colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
COLUMN_COUNT = 2
CHARACTERS_PER_INCH = 12
BAR_METRICS = ("unique_interactions", "success_rate")
MIN_VISIT_FRACTION = 1e-4  # the lower end of the color bar


class Plotter:
    """Plots the figures of `comparison`.

    Args:
        comparison: The runs.
        labels: The display names.
        panel_size: The width and height of one panel of curves, in inches.
        panels: The x axes against which the score is plotted.
        metrics: Further metrics, each plotted against steps.
    """

    def __init__(
        self,
        comparison: Comparison,
        labels: Labels,
        panel_size: tuple[float, float],
        panels: Sequence[str],
        metrics: Sequence[str],
    ) -> None:
        self.comparison = comparison
        self.labels = labels
        self.panel_size = panel_size
        self.panels = panels
        self.metrics = metrics
        self.colors = {method: COLORS[index % len(COLORS)] for index, method in enumerate(comparison.methods)}

    def iterate_figures(self) -> Iterator[tuple[str, str, Figure]]:
        """Yield `(kind, task, figure)` lazily, so that only one figure is in memory."""
        for task, groups in self.comparison.by_task.items():
            yield "curves", task, self._plot_curves(groups, self.comparison.scores[task])
            evaluated_tasks = get_evaluated_tasks(groups)
            if len(evaluated_tasks) > 1:
                yield "evaluation", task, self._plot_bars(groups, evaluated_tasks)
            if tasks_with_visits := [name for name in evaluated_tasks if _collect_entries(groups, name, "visits")]:
                yield "visits", task, self._plot_heat_maps(groups, tasks_with_visits)

    def _plot_curves(self, groups: Sequence[RunGroup], score: str) -> Figure:
        panels = [(score, x_metric) for x_metric in self.panels] + [(metric, "step") for metric in self.metrics]
        column_count = min(COLUMN_COUNT, len(panels))
        row_count = math.ceil(len(panels) / column_count)
        figure = self._create_figure(column_count, row_count, groups, {})
        for index, (metric, x_metric) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            for group in groups:
                _plot_curve(axes, group, metric, x_metric, self.colors[group.method])
            axes.set(xlabel=self.labels.format_metric(x_metric), ylabel=self.labels.format_metric(metric))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            low, high = axes.dataLim.intervaly
            if metric == "success_rate":
                axes.set_ylim(-0.02, 1.02)
            elif metric.startswith("bonus/") and 0 < 100 * low < high:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
        return figure

    def _plot_bars(self, groups: Sequence[RunGroup], tasks: Sequence[str]) -> Figure:
        random_results: list[dict] = [next(iter(_collect_entries(groups, task, "random")), {}) for task in tasks]
        extra_colors = {"Random policy": "silver"} if any(random_results) else {}
        figure = self._create_figure(COLUMN_COUNT, len(BAR_METRICS), groups, extra_colors)
        positions = np.arange(len(tasks))
        width = 0.8 / (len(groups) + len(extra_colors))
        for axes, name in zip(figure.subplots(len(BAR_METRICS), sharex=True), BAR_METRICS, strict=True):
            for index, group in enumerate(groups):
                value, low, high = np.array([estimate_evaluation_metric(group, task, name) for task in tasks]).T
                axes.bar(positions + index * width, value, width, color=self.colors[group.method])
                axes.vlines(positions + index * width, low, high, color="black", linewidth=0.7)
            random_values = np.array([result.get(name) for result in random_results], float)
            axes.bar(positions + len(groups) * width, random_values, width, color="silver")
            task_labels = [self.labels.format_task(task) for task in tasks]
            axes.set_xticks(positions + 0.4 - width / 2, task_labels, rotation=30, ha="right")
            axes.set_ylabel(self.labels.format_metric(name))
        return figure

    def _plot_heat_maps(self, groups: Sequence[RunGroup], tasks: Sequence[str]) -> Figure:
        """An unvisited cell is white to dark gray, by the fraction of levels in which it is a wall."""
        cells = [(group, task) for group in groups for task in tasks]
        column_count = len(tasks) if len(tasks) > 1 else min(len(groups), 6)
        row_count = math.ceil(len(cells) / column_count)
        figure = Figure(figsize=(1.5 * column_count + 1, 1.8 * row_count), layout="constrained")
        norm = LogNorm(MIN_VISIT_FRACTION, 1)
        color_scale = ScalarMappable(norm, "YlOrRd")
        for index, (group, task) in enumerate(cells, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            if visits := _collect_entries([group], task, "visits"):
                fractions = np.sum(visits, 0) / np.sum(visits)
                axes.pcolormesh(fractions, cmap=color_scale.cmap, norm=norm)
            if walls := _collect_entries([group], task, "walls"):
                axes.pcolormesh(np.mean(walls, 0), cmap="gray_r", vmin=0, vmax=1.5, zorder=0)
            method = textwrap.fill(self.labels.format_method(group.method), 24)
            axes.set_title(f"{method}\n{self.labels.format_task(task)}", fontsize=7)
            axes.set(xticks=[], yticks=[], aspect="equal")
            axes.invert_yaxis()
        figure.colorbar(color_scale, ax=figure.axes, label="Fraction of steps", extend="min", format="{x:g}")
        return figure

    def _create_figure(
        self, column_count: int, row_count: int, groups: Sequence[RunGroup], extra_colors: dict[str, str]
    ) -> Figure:
        """Create a figure for a grid of panels, with the task as its title and a legend of the methods below."""
        width = column_count * self.panel_size[0]
        line_length = max(1, int(CHARACTERS_PER_INCH * width))
        names = [*(self.labels.format_method(group.method) for group in groups), *extra_colors]
        colors = [*(self.colors[group.method] for group in groups), *extra_colors.values()]
        names = [textwrap.fill(name, line_length) for name in names]
        legend_columns = min(len(names), max(1, line_length // (max(map(len, names)) + 4)))
        line_count = math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns)
        figure = Figure((width, row_count * self.panel_size[1] + 0.4 + 0.2 * line_count), layout="constrained")
        handles = [Line2D([], [], color=color, linewidth=4) for color in colors]
        figure.legend(handles, names, loc="outside lower center", ncols=legend_columns, frameon=False, handlelength=1)
        figure.suptitle(textwrap.fill(self.labels.format_task(groups[0].task), line_length))
        return figure


def _collect_entries(groups: Sequence[RunGroup], task: str, name: str) -> list[Any]:
    """The value of `name` in each evaluation on `task` that has one."""
    return [entry[name] for group in groups for entry in get_evaluation_entries(group, task) if name in entry]


def _plot_curve(axes: Axes, group: RunGroup, metric: str, x_metric: str, color: Any) -> None:
    """Plot the mean where all finished runs have a value, each run's curve after that, and its evaluations."""
    points, values = group.interpolate_curves(metric, x_metric)
    if (is_measured := np.isfinite(values).all(0)).any():
        mean, low, high = curves = np.full((3, len(points)), np.nan)
        curves[:, is_measured] = estimate_mean(values[:, is_measured])
        axes.plot(points, mean, color=color, marker="o" if points[0] == points[-1] else None)
        axes.fill_between(points, low, high, color=color, alpha=0.15, linewidth=0)
    for run in group.runs:
        x, y = run.get_series(metric, x_metric)
        if run.is_evaluated(metric):
            axes.scatter(x, y, s=4, color=color, alpha=0.4, linewidths=0)
        is_shown = x >= (points[-1] if run.finished and len(points) else 0)
        axes.plot(x[is_shown], y[is_shown], color=color, linestyle="-" if run.finished else "--", linewidth=0.6)
