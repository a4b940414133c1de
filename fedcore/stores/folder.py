"""The run folder: telling one from any other folder, and keeping it to one writer."""

import errno
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
from msgspec import MsgspecError, Struct, json

from fedcore.errors import InvalidInput, NewerFormat, RunDamaged, RunLocked
from fedcore.formats import decode_versioned
from fedcore.stores import disk
from fedcore.stores.lease import LEASE, Lease, is_held

FORMAT = 1
MARKER = "fedcore-run.json"
LOCK = "fedcore-run.lock"
LOG = "log.sqlite"

# What an empty folder may hold: the remains of a first start that was cut short, and what file
# systems and file managers put there.
_HARMLESS = {LOCK, LEASE, MARKER + ".partial", "lost+found", ".DS_Store", "Thumbs.db"}


class _Marker(Struct, frozen=True):
    format: int
    id: str


def run_id(folder: Path) -> str | None:
    """The unique id of the run in `folder`, or None if it holds no run."""
    try:
        text = (folder / MARKER).read_bytes()
        return uuid.UUID(decode_versioned(text, _Marker, folder, FORMAT).id).hex
    except (FileNotFoundError, NotADirectoryError):
        return None
    except NewerFormat:
        raise
    except (MsgspecError, ValueError) as error:
        raise RunDamaged(
            f"{folder / MARKER} is damaged ({error}). Restore it from a copy."
        ) from None


@contextmanager
def locked(folder: Path) -> Iterator[Lease]:
    """Hold the folder as its only writer. It is made if need be, and refused if it holds anything
    but a run."""
    if folder.exists() and not folder.is_dir():
        raise InvalidInput(f"run_dir {folder} is a file. Name a new or empty folder.")
    if folder.is_dir() and run_id(folder) is None:
        names = {entry.name for entry in folder.iterdir()}
        if MARKER not in names and (others := sorted(names - _HARMLESS)):
            raise InvalidInput(
                f"{folder} is not a run folder, and is not empty: it holds {others[0]!r}. "
                "Name a new or empty folder."
            )
    with ExitStack() as stack:
        try:
            disk.make_folder(folder)
            lease = Lease(folder, locked=_lock(folder, stack))
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InvalidInput(
                f"run_dir {folder} cannot be written: {error}. Name another."
            ) from None
        stack.callback(lease.close)
        yield lease


def _lock(folder: Path, stack: ExitStack) -> bool:
    """False on a file system that has no locks."""
    lock = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        try:
            lock.acquire(timeout=0.3)  # Long enough to outwait `has_writer`.
        except filelock.Timeout:
            with suppress(FileNotFoundError):
                _is_locked(folder / LOCK)  # It raises what filelock 3 takes for a held lock.
            raise RunLocked(
                f"Another run is writing to {folder}, and holds its lock. "
                "Wait for it or stop it, or name another run_dir."
            ) from None
    except NotImplementedError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    stack.callback(lock.release)
    return True


def claim(folder: Path, id: str | None = None) -> str:
    """The id of the locked folder's run, which is begun if there is none."""
    if (known := run_id(folder)) is not None:
        return known
    marker = _Marker(FORMAT, id or uuid.uuid4().hex)
    disk.replace(folder / MARKER, json.encode(marker) + b"\n")
    return marker.id


def has_writer(folder: Path) -> bool:
    try:
        return _is_locked(folder / LOCK) or is_held(folder, locks_work=True)
    except FileNotFoundError:
        return is_held(folder, locks_work=True)
    except OSError:
        return is_held(folder, locks_work=False)


def _is_locked(path: Path) -> bool:
    """The file is only read, so that any user can ask, and none leaves a file of their own."""
    with path.open("rb") as file:
        try:
            if sys.platform == "win32":
                filelock.FileLock(path).acquire(timeout=0).lock.release()
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)  # A fork meanwhile would keep it past the close.
        except (BlockingIOError, filelock.Timeout):
            return True
    return False
