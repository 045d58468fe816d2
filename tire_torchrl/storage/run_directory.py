"""The files of a run directory: its config, metrics, summary and lock."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import AcquireReturnProxy, FileLock, SoftFileLease, Timeout

from tire_torchrl.config.resolver import create_unresolved
from tire_torchrl.config.run_config import MUTABLE_ON_RESUME, RunConfig, find_changed_settings
from tire_torchrl.errors import InputError, check_choice
from tire_torchrl.storage.migrations.config import migrate_config
from tire_torchrl.storage.migrations.versions import FORMAT_VERSION, FORMAT_VERSION_KEY
from tire_torchrl.storage.serialization import PARTIAL_SUFFIX, atomic_write, to_json

LOCK_FILE_NAME = ".lock"
LEASE_FILE_NAME = ".lease"
LEASE_SECONDS = 30.0
HEADER_KEYS = (FORMAT_VERSION_KEY, "recipe", "id")

Config = TypeVar("Config", bound=RunConfig)


def is_finished(settings: dict[str, Any], summary: dict[str, Any]) -> bool:
    """Whether the run of `summary` has reached the `steps` of `settings`, or stopped at their `stop_at_success`."""
    target = settings.get("stop_at_success")
    step = summary.get("steps", 0)
    is_solved = target is not None and summary.get("solved_at_step") is not None
    # A format-1 summary lacks `is_solved`, and has a success rate instead.
    rate = summary.get("success_rate")
    stopped = is_solved and summary.get("is_solved", rate is None or rate >= settings["stop_at_success"])
    return stopped or step >= settings["steps"]


class RunDirectory:
    """Reads and writes the text files of one run. What it reads is migrated to the current format."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"

    def check_unused(self) -> None:
        """Raise if the directory has any file but those of a run that was killed before it wrote `config.json`."""
        ignored_names = {LOCK_FILE_NAME, LEASE_FILE_NAME, self.config.name + PARTIAL_SUFFIX}
        if self.path.is_file() or any(file.name not in ignored_names for file in self.path.glob("*")):
            hint = f", or continue it with --resume {self.path}" if self.config.exists() else ""
            raise InputError(f"--out {self.path} is already used; choose a new directory{hint}")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other training processes from the directory. The lock is released when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = self._acquire_lock()
        except Timeout:
            raise InputError(f"another process is training in {self.path}; stop it first") from None
        with lock:
            yield

    def _acquire_lock(self) -> AcquireReturnProxy:
        try:
            return FileLock(self.path / LOCK_FILE_NAME, fallback_to_soft=False).acquire(blocking=False)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Without flock, another node can tell that the holder died only because it stops renewing its lease.
        lease = SoftFileLease(self.path / LEASE_FILE_NAME, lease_duration=LEASE_SECONDS)
        return lease.acquire(timeout=1.5 * LEASE_SECONDS)

    def list_checkpoints(self) -> list[Path]:
        """The run's checkpoints, newest first. Files with other names, such as a user's copies, are ignored."""
        return sorted(self.checkpoints.glob(f"step-{'[0-9]' * 12}.pt"), reverse=True)

    def write(self, name: str, content: dict[str, Any]) -> None:
        with atomic_write(self.path / name) as file:
            file.write(to_json(content, indent=2) + b"\n")

    def read(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.path / name} is not valid JSON ({error}); repair it") from None
        if not isinstance(content, dict):
            raise InputError(f"{self.path / name} holds a {type(content).__name__}, not a JSON object; repair it")
        return content

    def read_if_present(self, name: str) -> dict[str, Any]:
        return self.read(name) if (self.path / name).exists() else {}

    def save_config(self, config: RunConfig, run_id: str) -> None:
        header = {FORMAT_VERSION_KEY: FORMAT_VERSION, "recipe": config.recipe, "id": run_id}
        self.write(self.config.name, header | config.to_dict())

    def load_header(self) -> dict[str, Any]:
        """The content of `config.json`: the `HEADER_KEYS` and every setting."""
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run directory: it has no config.json; give the --out of a run")
        content = migrate_config(self.read(self.config.name), self.config)
        if missing := sorted(set(HEADER_KEYS) - content.keys()):
            raise InputError(f"{self.config} has no {missing[0]!r}; restore it")
        if isinstance(content.get("label"), int | float):  # users edit it to rename a method in reports
            content["label"] = str(content["label"])
        return content

    def load_config(self, config_class: type[Config]) -> Config:
        """The run's config. Raises for an unknown or missing setting; `RunConfig` skips recipe-specific settings."""
        content, defaults = self.load_header(), create_unresolved(config_class)
        if config_class is RunConfig:
            content = {name: value for name, value in content.items() if name in vars(defaults)}
        elif content["recipe"] != config_class.recipe:
            raise InputError(f"{self.path} is a run of {content['recipe']}; resume it with `tire {content['recipe']}`")
        return defaults.with_overrides(self._check_setting_names(content, defaults.to_dict()))

    def check_settings_unchanged(self, checkpoint_settings: dict[str, Any]) -> None:
        """Raise if `config.json` differs from the settings in a checkpoint, except in `MUTABLE_ON_RESUME`."""
        expected = json.loads(to_json(checkpoint_settings))
        settings = self._check_setting_names(self.load_header(), expected)
        self.check_mutable(find_changed_settings(expected, settings))

    def check_mutable(self, changed_settings: set[str]) -> None:
        """Raise if one of `changed_settings`, which differ from a checkpoint's, is not in `MUTABLE_ON_RESUME`."""
        if edited := sorted(changed_settings - MUTABLE_ON_RESUME):
            raise InputError(f"{edited[0]} in config.json is not what {self.path} was trained with; restore it")

    def _check_setting_names(
        self, content: dict[str, Any], expected: dict[str, Any], prefix: str = ""
    ) -> dict[str, Any]:
        """Return the settings in `content`, after checking that they have the names of `expected` at every depth."""
        settings = {name: value for name, value in content.items() if prefix + name not in HEADER_KEYS}
        for name, value in settings.items():
            check_choice(f"setting in {self.config}:", prefix + name, [prefix + known for known in expected])
            if isinstance(value, dict) and isinstance(expected[name], dict) and expected[name]:
                self._check_setting_names(value, expected[name], f"{prefix}{name}.")
        if missing := sorted(expected.keys() - settings.keys()):
            raise InputError(f"{self.config} has no setting {prefix + missing[0]!r}; add the value that the run had")
        return settings

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("ab") as file:
            file.write(to_json(row) + b"\n")

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        with atomic_write(self.metrics) as file:
            file.writelines(to_json(row) + b"\n" for row in rows)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows by step. A last line that is incomplete, as after a kill, is skipped."""
        *lines, unterminated_line = (self.metrics.read_bytes() if self.metrics.exists() else b"").split(b"\n")
        try:
            rows = [json.loads(line) for line in lines if line.strip()]
            with suppress(ValueError):
                rows.append(json.loads(unterminated_line))
            return sorted(rows, key=lambda row: row["step"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.metrics} has a line that is not a JSON row with a step ({error!r}); delete that line"
            ) from None
