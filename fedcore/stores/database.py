"""The SQLite database behind the log: its tables, and one connection that threads share."""

import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from fedcore.errors import RunDamaged
from fedcore.settings.checks import plain
from fedcore.stores import side_files

# `events` is only ever appended to. The other tables say what follows from it, and change in the
# same transactions.
_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS events (
    seq INTEGER PRIMARY KEY, round INTEGER NOT NULL, kind TEXT NOT NULL, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS events_by_kind ON events (kind);
CREATE INDEX IF NOT EXISTS events_by_round ON events (round);
CREATE TABLE IF NOT EXISTS voided (seq INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS metrics (
    split TEXT, name TEXT, round INTEGER, value REAL, PRIMARY KEY (split, name, round)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS metrics_by_value ON metrics (split, name, value, round);
CREATE TABLE IF NOT EXISTS files (
    path TEXT PRIMARY KEY, role TEXT NOT NULL, round INTEGER NOT NULL,
    bytes INTEGER NOT NULL, digest TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS files_by_role ON files (role, round);
CREATE TABLE IF NOT EXISTS client_states (
    client NOT NULL, round INTEGER NOT NULL, part INTEGER NOT NULL,
    digest TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (client, round, part));
CREATE INDEX IF NOT EXISTS client_states_by_round ON client_states (round);
CREATE TABLE IF NOT EXISTS assets (name TEXT PRIMARY KEY, digest TEXT NOT NULL, body BLOB NOT NULL);
COMMIT;
"""

Statement = tuple[str, Sequence[Any]]


class Database:
    def __init__(self, path: Path | None, *, writable: bool = False) -> None:
        """Without a path it is in memory. A reader connects on its first query."""
        self.lock = threading.RLock()
        self.before_write: Callable[[], None] = lambda: None
        """It may raise, to refuse a transaction."""
        self._path = path
        self._sealed: side_files.Stamp | None = None
        self._connection: sqlite3.Connection | None = None
        if writable:
            if path is not None:
                side_files.remove_foreign(path)
            with self._damage_named():
                connection = self._connect(str(path or ":memory:"))
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("PRAGMA synchronous = FULL")
                connection.execute("PRAGMA fullfsync = ON")  # For macOS: see `disk.sync`.
                # A small write-ahead log, since on a full disk it cannot be folded in to make room.
                connection.execute("PRAGMA wal_autocheckpoint = 256")
                connection.execute("PRAGMA journal_size_limit = 2097152")
                connection.executescript(_SCHEMA)

    def rows(self, query: str, *arguments: Any) -> list[Any]:
        # sqlite3 would bind a NumPy number, such as a round from a DataFrame, as a blob.
        arguments = plain(arguments)
        with self.lock, self._damage_named():
            while True:
                try:
                    connection = self._connection or self._connect_reader()
                    found = connection.execute(query, arguments).fetchall()
                    if not self._was_unsealed():
                        return found
                except sqlite3.DatabaseError:
                    if not self._was_unsealed():
                        raise
                self.close()

    def value(self, query: str, *arguments: Any) -> Any:
        rows = self.rows(query, *arguments)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of it is durable on leaving, or none of it happened."""
        with self.lock, self._damage_named():
            assert self._connection is not None
            self.before_write()
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield self._connection

    def copy_to(self, other: "Database") -> None:
        with self.lock:
            assert self._connection is not None and other._connection is not None
            self._connection.backup(other._connection)

    def close(self) -> None:
        """Let go of the file. A later query opens it again, for reading."""
        with self.lock:
            if self._path is not None and self._connection is not None:
                self._close()
                self._connection = self._sealed = None

    def _was_unsealed(self) -> bool:
        """A sealed log is read without locks, so what was read is void if a writer has come."""
        if self._sealed is None or self._path is None or not self._path.exists():
            return False
        return side_files.stamp_if_sealed(self._path) != self._sealed

    def _connect_reader(self) -> sqlite3.Connection:
        assert self._path is not None
        if not self._path.exists():
            return self._connect_empty()
        self._sealed = side_files.stamp_if_sealed(self._path)
        mode = "immutable=1" if self._sealed else "mode=ro"
        connection = self._connect(f"{self._path.as_uri()}?{mode}")
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'events'").fetchone():
            return connection
        self.close()
        return self._connect_empty()

    @staticmethod
    def _connect_empty() -> sqlite3.Connection:
        """A stand-in, for one query, for the log of a run that has only just begun."""
        connection = sqlite3.connect(":memory:")
        connection.executescript(_SCHEMA)
        return connection

    def _connect(self, target: str) -> sqlite3.Connection:
        self._connection = sqlite3.connect(
            target,
            uri=target.startswith("file:"),
            timeout=30,
            isolation_level=None,
            check_same_thread=False,
        )
        self._close = weakref.finalize(self, self._connection.close)
        return self._connection

    @contextmanager
    def _damage_named(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            raise RunDamaged(
                f"{self._path} is damaged ({error}). Restore it from a copy."
            ) from None


def checked(what: str, digest: str, body: bytes) -> bytes:
    """The body of a row that has a digest."""
    if xxhash.xxh3_128_hexdigest(body) != digest:
        raise RunDamaged(f"{what} does not match its digest. Restore the run folder from a copy.")
    return body
