"""Bytes in transit: in memory while they are few, and then in a file that has no name."""

import threading
import weakref
from concurrent.futures import Future
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

from anyio import to_thread

from fedcore.executors import Wakeup
from fedcore.weights.mapped import page_out

T = TypeVar("T")

_IN_MEMORY = 8 << 20


class Spool:
    """Grows at its end, and is read at any place, from any thread.

    It lasts as long as anyone holds it, since a download may outlive the round that it is for.
    """

    def __init__(self, folder: Path | None = None, in_memory: int = _IN_MEMORY) -> None:
        place = None if folder is None else str(folder)
        self._file = SpooledTemporaryFile(in_memory, dir=place)  # noqa: SIM115
        self._lock = threading.Lock()
        self._in_memory = in_memory
        self.size = 0
        weakref.finalize(self, self._file.close)

    def fits_memory(self, more: int = 0) -> bool:
        """If so, no call waits for a disk, and an event loop may make it."""
        return self.size + more <= self._in_memory

    def write(self, data: bytes | bytearray | memoryview, at: int | None = None) -> int:
        """Append the data, unless it is meant for a place `at` that is not the end."""
        with self._lock:
            if at not in (None, self.size):
                return 0
            self._file.seek(self.size)
            written = self._file.write(data)
            self.size += written
            return written

    def read_at(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class Cursor:
    """Reads a spool as a file."""

    def __init__(self, spool: Spool, offset: int = 0) -> None:
        self._spool = spool
        self._offset = offset

    @property
    def remaining(self) -> int:
        return self._spool.size - self._offset

    def read(self, size: int, /) -> bytes:
        data = self._spool.read_at(self._offset, size)
        self._offset += len(data)
        return data


class PagingOut:
    """A spool or a cursor for the codec, which so keeps few pages of mapped weights in memory."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, size: int, /) -> bytes:
        page_out()
        return bytes(self._file.read(size))

    def write(self, data: memoryview, /) -> int:
        page_out()
        return int(self._file.write(data))


async def outcome_of(future: Future[T], timeout: float | None = None) -> T:
    """The result of work on another thread, or `TimeoutError`. Giving up does not cancel it."""
    if not future.done():
        await Wakeup.after(future).wait(timeout)
    return future.result(timeout=0)


async def append(spool: Spool, data: bytes | bytearray, at: int) -> None:
    if spool.fits_memory(len(data)):
        spool.write(data, at)
    else:
        await to_thread.run_sync(spool.write, data, at)


async def piece_of(spool: Spool, offset: int, size: int) -> bytes:
    if spool.fits_memory():
        return spool.read_at(offset, size)
    return await to_thread.run_sync(spool.read_at, offset, size)
