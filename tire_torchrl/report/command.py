"""Compare runs: one HTML page, with its figures and tables beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from tire_torchrl.errors import InputError, check_choice, check_range
from tire_torchrl.report import tables
from tire_torchrl.report.comparison import Comparison
from tire_torchrl.report.figures import BAR_METRICS, Plotter
from tire_torchrl.report.formats import write_report_files, write_summary_table
from tire_torchrl.report.labels import Labels
from tire_torchrl.report.records import load_records


@dataclass(frozen=True)
class ReportConfig:
    """Compare runs, in report.html. Its figures, tables and data go to report-files/ beside it."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run directories, directories that contain them, or the runs.jsonl of an earlier report."""
    out: Path
    """The output directory. An earlier report there is replaced."""
    threshold: float | None = None
    """Count the steps to this score: the success rate, or else the human-normalized score, or else the return.
    Default: 0.95 for a success rate, and none for other scores."""
    metrics: tuple[str, ...] = ()
    """Further entries of metrics.jsonl to plot and tabulate, such as coverage."""
    baseline: str | None = None
    """The method that the others are compared with. Default: one with --reward none, or else the first."""
    labels: tuple[str, ...] = ()
    """NAME=TEXT entries that relabel a method, task or metric in the figures and in summary.tex."""
    size: tuple[float, float] = (4.4, 3.0)
    """The width and height of one panel, in inches."""
    panels: tuple[Literal["step", "seconds"], ...] = ("step", "seconds")
    """The x axes against which the score is plotted."""


def write_report(config: ReportConfig) -> tuple[Path, list[str]]:
    """Return the path of report.html, and the notes on the comparability of the runs."""
    check_range(-float("inf"), threshold=config.threshold or 0)
    check_range(1.5, 20, width=config.size[0], height=config.size[1])
    if not config.panels:
        raise InputError("--panels is empty; give step, seconds or both")
    records, load_notes = load_records(config.runs)
    metric_names = sorted({name for record in records for name in record.metrics})
    for metric in config.metrics:
        check_choice("metric", metric, metric_names)
    comparison = Comparison(records, config.baseline)
    tasks = [*comparison.by_task, *tables.get_evaluated_tasks(comparison.groups)]
    labels = Labels(config.labels, [*comparison.methods, *tasks, *metric_names, *BAR_METRICS])
    notes = [*load_notes, *comparison.iterate_notes()]
    named_tables = {
        "results": tables.build_results_table(comparison, config.threshold, config.metrics),
        "aggregate": tables.build_aggregate_table(comparison),
        "evaluations": tables.build_evaluations_table(comparison),
        "settings": tables.build_settings_table(comparison),
        "paper": tables.build_paper_table(comparison),
        "runs": tables.build_runs_table(comparison),
    }
    figures = Plotter(comparison, labels, config.size, config.panels, config.metrics).iterate_figures()
    path = write_report_files(config.out.expanduser(), notes, named_tables, figures, records)
    write_summary_table(config.out.expanduser(), named_tables["results"], labels)
    return path, notes
