"""A file whose bytes follow from a run's log, so that writing it again mends it."""

from abc import abstractmethod
from itertools import count
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from fedcore.errors import InvalidInput
from fedcore_adapters.trackers.tracker import TrackedRound, Tracker


class ResumableFile(Tracker):
    """Each record is compared with what the file has in its place, and written only if it differs.

    That one rule skips what an earlier start wrote, fills in what it lost, completes a torn
    record, and replaces the rounds that recovery went back on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._path = Path()
        self._head = b""
        self._file: BinaryIO | None = None
        self._offset = 0

    def close(self) -> None:
        """Close the file. The end of a run does this."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    @abstractmethod
    def _record(self, point: TrackedRound) -> bytes: ...

    def _rewind(self, path: Path, head: bytes) -> None:
        """`head` goes before the first record."""
        self._path, self._head, self._offset = path, head, 0

    def _write(self, point: TrackedRound) -> None:
        record = self._record(point)
        if self._offset == 0:
            record = self._head + record
            # The first record has a time in it, so only this run's file can begin with it.
            if not may_begin_with(self._path, record):
                _set_aside(self._path)
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
        self._file.seek(self._offset)
        if self._file.read(len(record)) != record:
            self._file.truncate(self._offset)
            self._file.write(record)
            self._file.flush()
        self._offset += len(record)


def may_begin_with(path: Path, start: bytes) -> bool:
    """True also of a file that is missing or cut short."""
    try:
        with path.open("rb") as file:
            return start.startswith(file.read(len(start)))
    except FileNotFoundError:
        return True


def place(setting: str, path: str | PathLike[str], *, folder: bool) -> Path:
    """Checked now, since a subscriber that fails later is only reported. Nothing is made yet."""
    if not isinstance(path, str | PathLike):
        raise InvalidInput(f"{setting} must be a path, not {path!r}.")
    found = Path(path).expanduser().resolve()
    nearest = next(each for each in (found, *found.parents) if each.exists())
    wanted = "folder" if folder or nearest != found else "file"
    if not (nearest.is_dir() if wanted == "folder" else nearest.is_file()):
        raise InvalidInput(f"{nearest} is not a {wanted}. Give another {setting}.")
    return found


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    path.rename(next(name for name in names if not name.exists()))
