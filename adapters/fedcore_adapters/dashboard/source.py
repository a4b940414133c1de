"""The runs that are watched. A folder may not exist yet, or be replaced by another run's."""

import os
import threading
from collections.abc import Collection, Iterable
from os import PathLike
from pathlib import Path

from fedcore.errors import FedcoreError, InvalidInput
from fedcore.harness import ending
from fedcore.stores import Store, open_run, run_id
from fedcore_adapters.dashboard.view import in_natural_order, listed

RunLocation = str | PathLike[str] | Store


class WatchedRun:
    def __init__(self, run: Path | Store) -> None:
        self.folder = run if isinstance(run, Path) else run.path
        self.id: str | None = None
        self._lock = threading.Lock()
        self._given = self._store = run if isinstance(run, Store) else None

    def store(self) -> Store | None:
        """The same object for as long as it is the same run."""
        with self._lock:
            if self.folder is not None and (found := run_id(self.folder)) != self.id:
                self._store = self._given or (open_run(self.folder) if found else None)
                self.id = found
            return self._store

    def rest(self) -> None:
        """Let go of the log's file until the next query, since a sweep has many."""
        if self._store is not None and self._given is None:
            self._store.close()


class WatchList:
    """What the user named. A folder of runs is listed anew each time, since a sweep adds to it."""

    def __init__(self, runs: RunLocation | Iterable[RunLocation]) -> None:
        given = runs if isinstance(runs, Iterable) and not isinstance(runs, str | bytes) else [runs]
        places = list(dict.fromkeys(map(_resolved, given)))
        if not places:
            raise InvalidInput("The list of runs is empty. Pass at least one run folder.")
        paths = [each if isinstance(each, Path) else each.path for each in places]
        known = _names([path for path in paths if path])
        names = [known[path] if path else f"run {n}" for n, path in enumerate(paths, 1)]
        self.title = listed(names)
        self._places = dict(zip(names, places, strict=True))
        self._known: dict[Path | Store, WatchedRun] = {}

    def runs(self) -> dict[str, WatchedRun]:
        """By name. A folder that holds no run yet stands for the one that may begin there."""
        found: dict[Path | Store, str] = {}
        for name, place in self._places.items():
            inner = runs_within(place) if isinstance(place, Path) else []
            prefix = f"{name}/" * (len(self._places) > 1)
            found |= {each: prefix + own for each, own in _names(inner).items()}
            if not inner:
                found[place] = name
        self._known = known = {each: self._known.get(each) or WatchedRun(each) for each in found}
        return {name: known[place] for place, name in found.items()}


def chosen_among(runs: Collection[str], name: str | None) -> str | None:
    """The run that a request is about. None if there are several and it names none."""
    if name and name not in runs:
        raise InvalidInput(f"There is no run {name!r:.200} here. The runs are {listed(runs)}.")
    return name or (next(iter(runs)) if len(runs) == 1 else None)


def runs_within(folder: Path) -> list[Path]:
    """The run folders in this one, and in its `runs/`, where `fedcore bench` keeps them."""
    if _holds_run(folder):
        return []
    inner = [*folder.glob("*/"), *folder.glob("runs/*/")]
    return sorted(filter(_holds_run, inner), key=lambda each: in_natural_order(each.name))


def is_vacant(place: Path) -> bool:
    """Whether a run or a sweep may yet begin here."""
    if not place.is_dir():
        return not place.exists()
    return all(each.name == "runs" or each.name.startswith("fedcore-") for each in place.iterdir())


def is_running(store: Store) -> bool:
    """Only the folder's lock tells a long round from a process that was killed."""
    return store.path is None or store.has_writer()


def is_over(store: Store) -> bool:
    """Whether the log is complete, unless the run is started again."""
    return ending(store) is not None and not store.has_writer()


def _holds_run(folder: Path) -> bool:
    try:
        return run_id(folder) is not None
    except FedcoreError:  # It is a run, and opening it will say what is wrong with it.
        return True
    except OSError:
        return False


def _resolved(run: object) -> Path | Store:
    if not isinstance(run, str | PathLike | Store):
        raise InvalidInput(
            f"{run!r:.100} is no run. Pass a run folder, a run's store, or a list of them."
        )
    return run if isinstance(run, Store) else Path(run).expanduser().resolve()


def _names(paths: list[Path]) -> dict[Path, str]:
    """Each path from the folder that holds them all, without bytes that JSON cannot hold."""
    try:
        common = os.path.commonpath([path.parent for path in paths])
        names = [path.relative_to(common) for path in paths]
    except ValueError:  # There are none, or they lie on different drives.
        names = paths
    texts = (name.as_posix().encode(errors="backslashreplace").decode() for name in names)
    return dict(zip(paths, texts, strict=True))
