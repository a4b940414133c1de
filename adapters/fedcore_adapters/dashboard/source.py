"""The run that is watched. Its folder may not exist yet, or be replaced by another run's."""

import threading
from os import PathLike
from pathlib import Path

from fedcore.errors import InvalidInput
from fedcore.harness import ending
from fedcore.stores import Store, open_run, run_id


class WatchedRun:
    def __init__(self, run: str | PathLike[str] | Store) -> None:
        if not isinstance(run, str | PathLike | Store):
            raise InvalidInput(f"{run!r} is no run. Pass a run folder, or a run's store.")
        self._lock = threading.Lock()
        self._id: str | None = None
        self._store = run if isinstance(run, Store) else None
        self._folder = None if isinstance(run, Store) else Path(run).expanduser().resolve()

    def store(self) -> Store | None:
        """The same object for as long as it is the same run."""
        if self._folder is None:
            return self._store
        with self._lock:
            if (found := run_id(self._folder)) != self._id:
                self._store = None if found is None else open_run(self._folder)
                self._id = found
            return self._store


def is_running(store: Store) -> bool:
    """Only the folder's lock tells a long round from a process that was killed."""
    return store.path is None or store.has_writer()


def is_over(store: Store) -> bool:
    """Whether the log is complete, unless the run is started again."""
    return ending(store) is not None and not store.has_writer()
