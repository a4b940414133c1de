"""Where a run's time went, and which clients held it up."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from fedcore import events
from fedcore.clients import ClientId
from fedcore.harness.history import SERVED
from fedcore.ports.store import EventStore
from fedcore.stores import Store
from fedcore.stores.paging import paged

STRAGGLES_AT = 1.5
"""A client is a straggler if its median turn takes this many times the median client's."""


class Straggler(Struct, frozen=True):
    client: ClientId
    seconds: float
    """The median over its turns."""
    times_median: float
    examples: int
    turns: int
    slowest_in: int
    """The number of rounds in which no client took longer."""


class WorkerStarts:
    """Finds the updates whose time includes the start of their worker, such as its first imports.

    That time is no fault of the client's. Make a new one at each `RunStarted`.
    """

    def __init__(self, store: Store) -> None:
        self._at_sites = SERVED in store.assets()
        self._first: dict[ClientId, tuple[int, float] | None] = {}

    def includes(self, update: events.UpdateAccepted) -> bool:
        """Whether this is a worker's first turn. Pass every update, in the order of the log."""
        # Clients that train as one group are each logged with the same share of its time.
        turn = update.round, update.seconds
        worker = update.client if self._at_sites else update.worker
        if self._first.setdefault(worker, turn) != turn:
            self._first[worker] = None
        return self._first[worker] is not None


def phases(store: EventStore) -> dict[str, float]:
    """Seconds in each phase, over all rounds."""
    totals: dict[str, float] = defaultdict(float)
    for timed in paged(store, events.RoundTimed):
        for phase, seconds in timed.phases.items():
            totals[phase] += seconds
    return dict(totals)


def stragglers(store: Store, limit: int = 5) -> list[Straggler]:
    """The slowest of the clients that straggle, slowest first."""
    turns: dict[ClientId, list[float]] = defaultdict(list)
    examples: dict[ClientId, int] = {}
    slowest: Counter[ClientId] = Counter()
    for _, group in groupby(_warm_updates(store), lambda update: update.round):
        updates = list(group)
        slowest[max(updates, key=lambda update: update.seconds).client] += 1
        for update in updates:
            turns[update.client].append(update.seconds)
            examples[update.client] = update.examples
    typical = {client: statistics.median_low(seconds) for client, seconds in turns.items()}
    if not typical or not (median := statistics.median_low(typical.values())):
        return []
    return [
        Straggler(c, typical[c], typical[c] / median, examples[c], len(turns[c]), slowest[c])
        for c in sorted(typical, key=typical.__getitem__, reverse=True)[:limit]
        if typical[c] >= STRAGGLES_AT * median
    ]


def _warm_updates(store: Store) -> Iterator[events.UpdateAccepted]:
    kinds: tuple[type[events.Event], ...] = (events.RunStarted, events.UpdateAccepted)
    starts = WorkerStarts(store)
    for event in paged(store, *kinds):
        if not isinstance(event, events.UpdateAccepted):
            starts = WorkerStarts(store)
        elif not starts.includes(event):
            yield event
