"""A run's log as a trace of rounds, phases and workers, in the JSON that Perfetto opens."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from fedcore import events
from fedcore.ports.store import EventStore
from fedcore.stores.paging import paged

_SERVER, _WORKERS = 1, 2
_ROUNDS, _PHASES = 1, 2


def write_trace(store: EventStore, path: str | Path) -> None:
    """Write a run's timeline as JSON that [Perfetto](https://ui.perfetto.dev) opens.

    It has a track of rounds, one of the server's phases, one for each worker with its clients'
    turns, and the test metrics as counters. It is made from the log afterwards, so it costs the run
    nothing and works for any run: `write_trace(open_run(folder), "trace.json")`.
    """
    with Path(path).open("wb") as file:
        file.write(b'{"displayTimeUnit": "ms", "otherData": {"fedcore_trace": 1}, "traceEvents": [')
        for number, record in enumerate(_records(store)):
            file.write((b",\n" if number else b"\n") + msgspec.json.encode(record))
        file.write(b"\n]}\n")


def _records(store: EventStore) -> Iterator[dict[str, Any]]:
    origin = next((event.time for event in paged(store, events.RunStarted)), 0.0)
    ends: dict[tuple[int, int], int] = {}

    def at(time: float) -> int:
        return max(0, round((time - origin) * 1e6))

    def span(
        name: str, pid: int, tid: int, start: float, end: float, **args: Any
    ) -> dict[str, Any]:
        # Viewers drop slices that overlap on one track, which a clock's jitter could cause.
        begin = max(at(start), ends.get((pid, tid), 0))
        ends[pid, tid] = max(begin, at(end))
        track = {"pid": pid, "tid": tid, "ts": begin, "dur": ends[pid, tid] - begin}
        return {"ph": "X", "name": name, **track, "args": args}

    yield _name("process", "server", _SERVER)
    yield _name("thread", "rounds", _SERVER, _ROUNDS)
    yield _name("thread", "phases", _SERVER, _PHASES)
    yield _name("process", "workers", _WORKERS)
    for timed in paged(store, events.RoundTimed):
        start = timed.time - sum(timed.phases.values())
        yield span(f"round {timed.round}", _SERVER, _ROUNDS, start, timed.time)
        for phase, seconds in timed.phases.items():
            yield span(phase, _SERVER, _PHASES, start, start := start + seconds, round=timed.round)
        updates = store.events(events.UpdateAccepted, round=timed.round)
        for update in sorted(updates, key=lambda update: update.started):
            tid = 100 + update.worker
            if (_WORKERS, tid) not in ends:
                yield _name("thread", f"worker {update.worker}", _WORKERS, tid)
            facts = {"round": update.round, "examples": update.examples, "bytes": update.bytes}
            end = update.started + update.seconds
            yield span(str(update.client), _WORKERS, tid, update.started, end, **facts)
    for done in paged(store, events.RoundCompleted):
        for name, value in done.metrics.get("test", {}).items():
            if math.isfinite(value):
                counter = {"pid": _SERVER, "ts": at(done.time), "args": {name: value}}
                yield {"ph": "C", "name": "test", **counter}
    for kind in (events.ClientFailed, events.UpdateRejected, events.AttemptAbandoned):
        for event in paged(store, kind):
            mark = {"pid": _SERVER, "tid": _ROUNDS, "ts": at(event.time)}
            yield {"ph": "i", "name": kind.__name__, **mark, "args": events.as_dict(event)}


def _name(kind: str, name: str, pid: int, tid: int = 0) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
