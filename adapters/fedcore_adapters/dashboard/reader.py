"""Keeps the watched runs' aggregates up to date, and answers the page from them."""

import hashlib
import sqlite3
import threading
import time
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from fedcore.errors import FedcoreError
from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.comparison import ComparedRun, compare
from fedcore_adapters.dashboard.results import study_file
from fedcore_adapters.dashboard.source import WatchedRun, WatchList, chosen_among, is_vacant
from fedcore_adapters.dashboard.summary import summarize
from fedcore_adapters.dashboard.view import View, clipped

UNREADABLE = (FedcoreError, OSError, sqlite3.Error)

_READING_SECONDS = 0.4
"""Long logs are shown in part after this long, and the page asks again at once."""
_RUNS = 200


class SummaryReader:
    def __init__(self, watched: WatchList) -> None:
        self._watched = watched
        self._lock = threading.Lock()
        self._aggregates: WeakKeyDictionary[WatchedRun, RunAggregate] = WeakKeyDictionary()

    def answer(self, run: str | None, view: View, known: str | None) -> dict[str, Any] | None:
        """None if the page has this version already."""
        with self._lock:
            runs, deadline = self._watched.runs(), time.monotonic() + _READING_SECONDS
            if (name := chosen_among(runs, run)) is None:
                return self._of_several(runs, view, known, deadline)
            head = {"name": name, "runs": len(runs)}
            aggregate = self._read_on(runs[name], deadline)
            if aggregate is None or aggregate.started is None:
                return head | {"version": "", "state": _absence(runs[name])}
            version = f"{aggregate.version}.{len(runs)}.{bool(study_file(aggregate))}"
            head |= {"version": version, "state": aggregate.state}
            return None if version == known else head | summarize(aggregate, view)

    def _of_several(
        self, runs: dict[str, WatchedRun], view: View, known: str | None, deadline: float
    ) -> dict[str, Any] | None:
        compared: list[ComparedRun] = []
        absent: list[tuple[str, str, str]] = []
        before = len(self._aggregates)
        for name, run in islice(runs.items(), _RUNS):
            # Each answer takes in at least one new run, however long the known ones took.
            is_late = len(self._aggregates) > before and time.monotonic() > deadline
            if is_late and run not in self._aggregates:
                absent.append((name, "loading", ""))
                continue
            try:
                aggregate = self._read_on(run, deadline)
            except UNREADABLE as error:  # One damaged run does not hide the others.
                absent.append((name, "unreadable", clipped(error, 500)))
                continue
            if aggregate is None or aggregate.started is None:
                absent.append((name, _absence(run), ""))
            else:
                compared.append(ComparedRun.of(name, run.id, aggregate))
                run.rest()
        states = {each.aggregate.state for each in compared} | {each[1] for each in absent}
        state = next((each for each in ("loading", "running") if each in states), "")
        parts = len(runs), absent, [each.aggregate.version for each in compared]
        if (version := hashlib.sha256(repr(parts).encode()).hexdigest()) == known:
            return None
        head = {"name": self._watched.title, "runs": len(runs), "absent": absent}
        return head | {"version": version, "state": state} | compare(compared, view)

    def _read_on(self, run: WatchedRun, deadline: float) -> RunAggregate | None:
        aggregate = self._aggregates.pop(run, None)
        if (store := run.store()) is None:
            return None
        if aggregate is None or aggregate.store is not store or aggregate.is_outdated():
            aggregate = RunAggregate(store)
        aggregate.catch_up(deadline)
        self._aggregates[run] = aggregate
        return aggregate


def _absence(run: WatchedRun) -> str:
    return "waiting" if run.id or run.folder is None or is_vacant(run.folder) else "no run"
