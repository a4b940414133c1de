"""Keeping a run folder to one writer among machines, which are told apart by their host names.

A file lock may not reach other machines: Lustre with `localflock`, and NFS with `nolock`, keep
locks to each node. So the writer also leaves its name in the folder, and touches that file while it
lives. A start that finds another machine's name there watches the file. A touch means `RunLocked`,
and after `_PATIENCE` seconds without one it takes over. Before each transaction the writer checks
that the file is still its own, so one that was suspended and taken for dead fails.
"""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from fedcore.errors import RunLocked

LEASE = "fedcore-run.writer"

_PATIENCE = 15.0
"""Seconds without a touch after which a writer counts as dead."""
_CLOCK_SKEW = 300.0
"""A last touch that is older than this cannot be a matter of clocks, so no start waits for it."""


class _LeaseHolder(Struct, frozen=True):
    format: int
    host: str
    process: int
    token: str


class Lease:
    def __init__(self, folder: Path, *, locked: bool) -> None:
        """Take the lease, or raise `RunLocked`. `locked` says that the file lock is held, which
        rules out another writer on this machine."""
        self._path = folder / LEASE
        self._own = _LeaseHolder(1, socket.gethostname(), os.getpid(), uuid.uuid4().hex)
        holder, touched = _read(self._path)
        if holder is not None and not (locked and holder.host == self._own.host):
            self._outwait(holder, touched)
        self._path.unlink(missing_ok=True)
        self._path.write_bytes(json.encode(self._own))
        self._touched = time.time()
        self._closing = threading.Event()
        self._toucher = threading.Thread(target=self._renew, name="fedcore-lease", daemon=True)
        self._toucher.start()

    def check(self) -> None:
        """Another may have taken it in the same instant, or while this process was suspended."""
        holder, _ = _read(self._path)
        if holder != self._own and (holder is not None or time.time() > self._touched + _PATIENCE):
            where = f" on {holder.host}" if holder else ""
            raise RunLocked(
                f"Another run{where} has taken over {self._path.parent}, so this one writes no "
                "more. Start only one run for each run_dir."
            )

    def close(self) -> None:
        self._closing.set()
        self._toucher.join()
        with suppress(OSError):
            if _read(self._path)[0] == self._own:
                self._path.unlink()

    def _outwait(self, holder: _LeaseHolder, touched: float) -> None:
        """Machines' clocks may differ, so a recent writer is dead only if it stays silent."""
        if time.time() - touched > _CLOCK_SKEW:
            return
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(_PATIENCE / 100)
            if (now := _read(self._path))[0] is None:
                return
            if now != (holder, touched):
                raise RunLocked(
                    f"Another run is writing to {self._path.parent}: process {holder.process} on "
                    f"{holder.host}. Wait for it or stop it, or name another run_dir."
                )

    def _renew(self) -> None:
        while not self._closing.wait(_PATIENCE / 10):
            with suppress(OSError):
                if _read(self._path)[0] == self._own:
                    os.utime(self._path)
                    self._touched = time.time()


def is_held(folder: Path, *, locks_work: bool) -> bool:
    """Whether a writer lives whose file lock this machine would not see."""
    holder, touched = _read(folder / LEASE)
    if holder is None or (locks_work and holder.host == socket.gethostname()):
        return False
    return time.time() - touched < _PATIENCE


def _read(path: Path) -> tuple[_LeaseHolder | None, float]:
    """Opening the file, unlike asking for its time, gets past a network file system's cache."""
    try:
        with path.open("rb") as file:
            return json.decode(file.read(), type=_LeaseHolder), os.fstat(file.fileno()).st_mtime
    except (OSError, MsgspecError, UnicodeError):
        return None, 0.0
