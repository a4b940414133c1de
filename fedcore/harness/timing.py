"""Where a run's time went, and which clients held it up."""

import statistics
from collections import Counter, defaultdict
from itertools import groupby

from msgspec import Struct

from fedcore import events
from fedcore.clients import ClientId
from fedcore.ports.store import EventStore
from fedcore.stores.metric_table import paged

STRAGGLES_AT = 1.5
"""A client is a straggler if its median turn takes this many times the median client's."""


class Straggler(Struct, frozen=True):
    client: ClientId
    seconds: float
    """The median over its turns, which a worker's slow first call does not move."""
    times_median: float
    examples: int
    turns: int
    slowest_in: int
    """The number of rounds in which no client took longer."""


def phases(store: EventStore) -> dict[str, float]:
    """Seconds in each phase, over all rounds."""
    totals: dict[str, float] = defaultdict(float)
    for timed in paged(store, events.RoundTimed):
        for phase, seconds in timed.phases.items():
            totals[phase] += seconds
    return dict(totals)


def stragglers(store: EventStore, limit: int = 5) -> list[Straggler]:
    """The slowest of the clients that straggle, slowest first."""
    turns: dict[ClientId, list[float]] = defaultdict(list)
    examples: dict[ClientId, int] = {}
    slowest: Counter[ClientId] = Counter()
    for _, group in groupby(paged(store, events.UpdateAccepted), lambda update: update.round):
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
