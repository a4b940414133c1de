"""SQLite's -wal and -shm files, which belong to whichever user made them."""

import os
from pathlib import Path

from fedcore.errors import InvalidInput

Stamp = tuple[int, int, int]


def stamp_if_sealed(log: Path) -> Stamp | None:
    """The log's inode, size and time if it is sealed, and otherwise None.

    A log is sealed if it is closed and this user must read it without side files, because they
    cannot be made or would shut out the log's owner. A changed stamp shows that a writer has come.
    """
    found = log.stat()
    is_ours = not hasattr(os, "geteuid") or found.st_uid == os.geteuid()
    if (is_ours and os.access(log.parent, os.W_OK)) or Path(f"{log}-wal").exists():
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def remove_foreign(log: Path) -> None:
    """For the writer, before it connects: another user's reader may have left them behind."""
    wal, index = Path(f"{log}-wal"), Path(f"{log}-shm")
    for path in (wal, index):
        if not path.exists() or os.access(path, os.W_OK):
            continue
        problem = f"{path} belongs to another user, and SQLite must write to it."
        if path == wal and path.stat().st_size:
            raise InvalidInput(f"{problem} It holds part of the log: have it made writable.")
        try:
            path.unlink()
        except PermissionError:
            raise InvalidInput(f"{problem} It holds nothing of the log: have it deleted.") from None
