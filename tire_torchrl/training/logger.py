"""Send a run's metrics to its directory and to Weights & Biases."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import wandb

from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.errors import InputError
from tire_torchrl.storage.run_directory import RunDirectory

SENT_STEP_FILE = "wandb/sent.json"
FINISH_TIMEOUT = 60  # seconds; by default W&B waits for its server indefinitely


class Logger:
    """Logs each step once. A resumed run replaces the rows that are newer than its checkpoint."""

    def __init__(self, directory: RunDirectory, config: RunConfig, run_id: str, mode: str, step: int) -> None:
        self.directory = directory
        (directory.path / "wandb").mkdir(exist_ok=True)
        rows = directory.read_metrics()
        # W&B cannot delete rows, so it receives none until the run passes the last step that it may have.
        recorded_step = directory.read_if_present(SENT_STEP_FILE).get("step", 0)
        self.sent_step = max([recorded_step, *(row["step"] for row in rows)])
        directory.write(SENT_STEP_FILE, {"step": self.sent_step})
        directory.write_metrics([row for row in rows if row["step"] <= step])
        self.run = None if mode == "disabled" else _start_wandb(directory, config, run_id, mode)

    def log(self, row: dict[str, Any], video: Path | None = None) -> None:
        self.directory.append_metrics(row)
        if self.run is not None and row["step"] > self.sent_step:
            with self._suppress_wandb_errors(self.run):
                row = row | {"video": video and wandb.Video(str(video.absolute()), format="gif")}
                values = {name: value for name, value in row.items() if value is not None}
                self.run.log(values, row["step"], commit=True)

    def summarize(self, summary: dict[str, Any]) -> None:
        self.directory.write("summary.json", summary)
        if self.run is not None:
            with self._suppress_wandb_errors(self.run):
                self.run.summary.update(summary)

    def close(self, failed: bool) -> None:
        if self.run is not None:
            with self._suppress_wandb_errors(self.run):
                self.run.finish(exit_code=int(failed))

    @contextmanager
    def _suppress_wandb_errors(self, run: wandb.Run) -> Iterator[None]:
        """If W&B fails, print a warning and continue without it."""
        try:
            yield
        except Exception as error:  # Its errors have no common base class, and some have no message.
            cause = "its upload timed out" if isinstance(error, TimeoutError) else f"its process failed, with {error!r}"
            print(
                f"warning: W&B is disconnected, as {cause}. Training continues, and metrics.jsonl gets every row; "
                f"upload those that W&B recorded with `wandb sync --no-skip-online {run.settings.sync_dir}`",
                file=sys.stderr,
            )
            self.run = None
            _reset_wandb()


def generate_run_id() -> str:
    """Return a random id, or the one from a sweep's agent, since W&B then ignores any other."""
    return ("WANDB_SWEEP_ID" in os.environ and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(6)


def check_wandb_project(project: str) -> None:
    """Raise `InputError` if W&B rejects `project` as a project name."""
    try:
        wandb.Settings(project=project)
    except wandb.Error as error:
        raise InputError(
            f"--wandb-project {project} is invalid ({error}); to select a team, set WANDB_ENTITY"
        ) from None


def resolve_wandb_mode(requested: str | None) -> str:
    """Return `requested`, else W&B's configured mode, else "online" if logged in. Never prompts for a key."""
    if requested in ("offline", "disabled"):
        return requested
    settings = wandb.setup().settings
    settings.silent = True  # Otherwise `wandb.login` waits for the server to return the username.
    configured = os.environ.get("WANDB_MODE") or settings.mode  # an earlier call may have changed the latter
    if requested is None and configured in ("offline", "dryrun", "disabled"):
        return "disabled" if configured == "disabled" else "offline"
    settings.mode = "online"
    if wandb.run is not None and wandb.run.settings.mode == "online":  # `wandb.login` is False during a run.
        return "online"
    try:
        if wandb.login(prompt=False, verify=False):
            return "online"
    except wandb.Error as error:
        raise InputError(f"W&B's key is not usable ({error}); run `wandb login`, or use --wandb offline") from None
    if requested == "online":
        raise InputError("--wandb online needs a W&B key; run `wandb login`, or use --wandb offline")
    return "offline"


def _reset_wandb() -> None:
    """After a failure, W&B retains the run's id or its dead process, which would fail the next start and the exit."""
    wandb.run = None
    with suppress(Exception, SystemExit):
        wandb.teardown()


def _get_run_name(directory: RunDirectory, config: RunConfig) -> str:
    """Return the directory's name. In a grid that is only the seed, so the task and the method precede it."""
    path = directory.path.resolve()
    if path.name != f"seed-{config.seed}":
        return path.name
    return f"{config.task}/{config.label or path.parent.name}/{path.name}"


def _start_wandb(directory: RunDirectory, config: RunConfig, run_id: str, mode: Any) -> wandb.Run:
    try:
        active_run = wandb.setup().most_recent_active_run
        run = wandb.init(
            project=config.wandb_project,
            name=_get_run_name(directory, config),
            id=run_id,
            resume="allow",  # offline too, where it is recorded for `wandb sync`
            # By default W&B returns the caller's active run, which is correct only in a sweep.
            reinit="create_new" if active_run is not None and active_run.id != run_id else None,
            group=config.wandb_group,
            job_type=config.recipe,
            config=config.to_dict(),
            allow_val_change=True,
            dir=directory.path.absolute(),  # W&B's service keeps its initial working directory.
            mode=mode,
            settings=wandb.Settings(
                silent=True,
                console="off",
                finish_timeout=wandb.setup().settings.finish_timeout or FINISH_TIMEOUT,
                finish_timeout_raises=True,
            ),
        )
    except Exception as error:
        _reset_wandb()
        cause = " ".join(str(error).split()) or repr(error)
        if config.wandb is None and mode == "online":  # logged in, but perhaps on a node with no network
            print(f"warning: W&B is offline for this run ({cause}); upload it later with `wandb sync`", file=sys.stderr)
            return _start_wandb(directory, config, run_id, "offline")
        raise InputError(f"W&B did not start ({cause}); fix that, or use --wandb disabled") from None
    if mode == "online":
        print(f"W&B: {run.url}", file=sys.stderr)
    return run
