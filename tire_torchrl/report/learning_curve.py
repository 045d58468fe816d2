"""A run's learning curve."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.storage.run_directory import RunDirectory


def plot_learning_curve(run: Path, path: Path) -> None:
    """Plot the success rate and the return against steps, to `path`."""
    directory = RunDirectory(run)
    config = directory.load_config(RunConfig)
    rows = directory.read_metrics()
    figure = Figure(figsize=(6, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for key, label, marker in (("success_rate", "success rate", "."), ("return", "task return", None)):
        measured_rows = [row for row in rows if row[key] is not None]
        steps = [row["step"] for row in measured_rows]
        axes.plot(steps, [row[key] for row in measured_rows], label=label, marker=marker)
    axes.set(title=f"{config.task}, --reward {config.reward}", xlabel="agent steps", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path)
