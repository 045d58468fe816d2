"""A bounded disk cache of encoded levels, which all processes of a user share. Any failure is a cache miss."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

DIRECTORY_VARIABLE = "TIRE_CACHE_DIR"
FILE_NAME = "levels.sqlite"
MAX_CACHE_BYTES = 256 * 2**20
LOCK_TIMEOUT_SECONDS = 1.0


def get_cache_path() -> Path | None:
    """Return the path of the cache file, or None if the cache is disabled or the user has no home directory."""
    try:
        if (directory := os.environ.get(DIRECTORY_VARIABLE)) is not None:
            return Path(directory).expanduser().absolute() / FILE_NAME if directory else None
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tire-torchrl" / FILE_NAME
    except RuntimeError:
        return None


@dataclass(frozen=True)
class LevelCache:
    """Maps keys to records, both bytes, in the SQLite file `path`. Beyond `max_bytes`, the oldest are deleted.

    With `path=None`, nothing is stored.
    """

    path: Path | None
    max_bytes: int = MAX_CACHE_BYTES

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the records of those `keys` that are stored and intact."""
        records: dict[bytes, bytes] = {}
        if self.path is None:
            return records
        with _suppress_cache_errors(self.path), closing(_connect(self.path, "ro")) as connection:
            connection.execute("BEGIN")  # one file lock for all queries
            for key in keys:
                row = connection.execute("SELECT CAST(value AS BLOB) FROM levels WHERE key = ?", [key]).fetchone()
                if row is not None and (record := _decode_value(key, row[0])) is not None:
                    records[key] = record
        return records

    def write(self, records: Mapping[bytes, bytes]) -> None:
        """Store `records` in one transaction."""
        if self.path is None:
            return
        rows = [(key, zlib.compress(key + record, level=1)) for key, record in records.items()]
        with _suppress_cache_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(_connect(self.path, "rwc")) as connection:
                connection.execute("PRAGMA synchronous = OFF")  # Checksums detect the damage of a power loss.
                connection.execute("BEGIN IMMEDIATE")
                connection.execute("CREATE TABLE IF NOT EXISTS levels (key BLOB UNIQUE, value BLOB)")
                connection.executemany("REPLACE INTO levels VALUES (?, ?)", rows)
                if _count_used_bytes(connection) > self.max_bytes:
                    midpoint = "(SELECT (MIN(rowid) + MAX(rowid)) / 2 FROM levels)"
                    connection.execute(f"DELETE FROM levels WHERE rowid <= {midpoint}")
                connection.execute("COMMIT")


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}", LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True)


def _count_used_bytes(connection: sqlite3.Connection) -> int:
    query = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count"
    return connection.execute(f"{query}, pragma_page_size").fetchone()[0]


def _decode_value(key: bytes, value: bytes | None) -> bytes | None:
    """Return the record in `value`, or None unless it has a valid checksum and was written for `key`."""
    try:
        content = zlib.decompress(value or b"")
    except zlib.error:
        return None
    return content.removeprefix(key) if content.startswith(key) else None


@contextmanager
def _suppress_cache_errors(path: Path) -> Iterator[None]:
    """Ignore a missing, locked or read-only cache and a full disk. Delete a corrupt file, so that it is rebuilt."""
    try:
        yield
    except (sqlite3.OperationalError, OSError):
        pass
    except (sqlite3.DatabaseError, UnicodeDecodeError):  # The message for a corrupt schema may not be text.
        with suppress(OSError):
            path.unlink()
