"""Files that survive a power cut. Every write of a run folder but the log's goes through here."""

import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import xxhash
from msgspec import Struct


class Written(Struct, frozen=True):
    bytes: int
    digest: str


class _Digesting:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._file.write(data)


def write(path: Path, fill: Callable[[BinaryIO], object]) -> Written:
    """Make a new file. It is durable once its folder is synced too."""
    try:
        with path.open("wb") as file:
            fill(cast(BinaryIO, digesting := _Digesting(file)))
            file.flush()
            sync(file.fileno())
            return Written(file.tell(), digesting.hash.hexdigest())
    except OSError:
        path.unlink(missing_ok=True)  # On a full disk, the log needs this room to say so.
        raise


def replace(path: Path, data: bytes) -> None:
    """Write `data` to a file so that it survives a power cut, either wholly or not at all."""
    partial = path.with_name(path.name + ".partial")
    write(partial, lambda file: file.write(data))
    partial.replace(path)
    sync_folder(path.parent)


def duplicate(source: Path, target: Path) -> None:
    """A second name for a file that never changes, or a copy where there can be none."""
    try:
        os.link(source, target)
    except OSError:
        with source.open("rb") as original:
            write(target, lambda file: shutil.copyfileobj(original, file))
    sync_folder(target.parent)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync(descriptor: int) -> None:
    """Return once all that was written to the open file would survive a power cut."""
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Network shares and some other file systems lack the call.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def problem_with(path: Path, expected: Written) -> str | None:
    """What is wrong with the file, if it is not as it was written."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, cast(Any, xxhash.xxh3_128))
    except FileNotFoundError:
        return f"{path} is missing"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return None if digest.hexdigest() == expected.digest else f"{path} does not match its digest"
