"""A site's record of all that it sent, as JSON lines that form a chain of hashes.

A line of `audit.jsonl` is `{"hash":"H",` and then the rest of an `AuditEntry`. H is the SHA-256 of
the line without that key. `audit.count` holds the last entry's number, so that a lost end shows
too. The hashes have no key, so whoever can write to the folder can write a whole new chain.

An entry is on the disk before its message leaves. A message that is sent again in a row, such as an
idle site's poll, has one entry. The turns that `max_turns` limits are counted from this log.
"""

import hashlib
import re
import threading
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec import MsgspecError, Struct, json

from fedcore.errors import InvalidInput, RunDamaged, RunFailed
from fedcore.formats import decode_versioned
from fedcore.stores import replace_file, sync_file

LOG = "audit.jsonl"
_COUNT = "audit.count"
_FORMAT = 1
_LINE = re.compile(rb'\{"hash":"([0-9a-f]{64})",(.*)\n', re.DOTALL)


class AuditEntry(Struct, frozen=True, kw_only=True):
    format: int
    number: int
    previous: str
    """The hash of the entry before, or "" in the first."""
    time: str
    what: str
    """The message: "poll", "join", "update", "test result", "reply" (to a stage, such as keys for
    secure aggregation), "progress", "failure" or "leave". Or "turn", which begins a turn and sends
    nothing."""
    bytes: int
    sha256: str
    """Of the message's body, as `bytes` is its size."""
    details: dict[str, Any]
    """The message's counts, metrics and text, and the settings and privacy in force. An update's
    "tensor_bytes" is the size in the coordinator's `UpdateAccepted`."""


class AuditReader:
    """Reads and verifies a log, and goes on later from where it stopped."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG
        self.count = 0
        self.hash = ""
        self.offset = 0

    def entries(self) -> Iterator[AuditEntry]:
        """A last line without its end is no entry: a crash cut it short, so nothing was sent."""
        mark = self.path.with_name(_COUNT)
        known = mark.read_bytes() if mark.exists() else b""
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self.offset)
                while (line := file.readline()).endswith(b"\n"):
                    yield self._verified(line)
        if known.isdigit() and int(known) > self.count:
            raise self._damaged(f"it ends after entry {self.count}, and once had {int(known)}")

    def _verified(self, line: bytes) -> AuditEntry:
        found, number = _LINE.fullmatch(line), self.count + 1
        if not found or _digest(body := b"{" + found[2]) != found[1].decode():
            raise self._damaged(f"entry {number} does not match its hash")
        try:
            entry = decode_versioned(body, AuditEntry, self.path, _FORMAT)
        except MsgspecError as error:
            raise self._damaged(f"entry {number} is malformed ({error})") from None
        if (entry.number, entry.previous) != (number, self.hash):
            raise self._damaged(f"line {number} is not the entry that followed the one before it")
        self.count, self.hash, self.offset = number, found[1].decode(), self.offset + len(line)
        return entry

    def _damaged(self, how: str) -> RunDamaged:
        return RunDamaged(f"The audit log {self.path} was changed: {how}. Restore it from a copy.")


class AuditLog:
    """Any thread may append, and so may a process that takes over the site's folder.

    Without a folder it only counts turns.
    """

    def __init__(self, folder: Path | None) -> None:
        self.turns: Counter[str] = Counter()
        """By kind, over all runs."""
        self._reader = None if folder is None else AuditReader(folder)
        self._lock = threading.Lock()
        if self._reader is not None:
            try:
                self._reader.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file_lock = FileLock(self._reader.path.with_suffix(".lock"))
                with self._file_lock:
                    self._catch_up(self._reader)
                    if not self._reader.path.exists():
                        replace_file(self._reader.path, b"")
            except OSError as error:
                raise InvalidInput(f"state_dir cannot be used: {error}") from None

    @property
    def durable(self) -> bool:
        return self._reader is not None

    def begin_turn(self, kind: str, details: dict[str, Any]) -> None:
        if self._reader is None:
            self.turns[kind] += 1
        self.append("turn", 0, "", {"kind": kind, **details})

    def append(self, what: str, size: int, sha256: str, details: dict[str, Any]) -> None:
        """It is on the disk when this returns."""
        if (reader := self._reader) is None:
            return
        try:
            with self._lock, self._file_lock:
                self._catch_up(reader)
                entry = AuditEntry(
                    format=_FORMAT,
                    number=reader.count + 1,
                    previous=reader.hash,
                    time=datetime.now(UTC).isoformat(timespec="seconds"),
                    what=what,
                    bytes=size,
                    sha256=sha256,
                    details=details,
                )
                body = json.encode(entry)
                with reader.path.open("r+b") as file:
                    file.truncate(file.seek(reader.offset))
                    file.write(b'{"hash":"%s",%s\n' % (_digest(body).encode(), body[1:]))
                    file.flush()
                    sync_file(file.fileno())
                self._catch_up(reader)
                reader.path.with_name(_COUNT).write_text(str(reader.count), encoding="ascii")
        except OSError as error:
            raise RunFailed(
                f"The audit log cannot be written, so nothing more is sent: {error}"
            ) from None

    def _catch_up(self, reader: AuditReader) -> None:
        self.turns.update(each.details["kind"] for each in reader.entries() if each.what == "turn")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
