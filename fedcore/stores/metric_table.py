"""A run's metrics as columns."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fedcore.events import Event, MetricRecorded, ModelTested, RoundCompleted
from fedcore.ports.store import EventStore
from fedcore.stores.paging import paged

_COLUMNS = ("round", "split", "client", "name", "value", "weight")


def metric_table(store: EventStore) -> dict[str, list[Any]]:
    rows: list[tuple[Any, ...]] = []
    points: list[MetricRecorded] = []
    kinds: tuple[type[Event], ...] = (MetricRecorded, RoundCompleted, ModelTested)
    for event in paged(store, *kinds):
        if isinstance(event, RoundCompleted | ModelTested):
            own = [each for each in points if each.round == event.round]
            rows += _rows(event, own)
            points = []
        elif isinstance(event, MetricRecorded) and not event.progress:
            points.append(event)
    return {name: [row[place] for row in rows] for place, name in enumerate(_COLUMNS)}


def _rows(done: RoundCompleted | ModelTested, points: list[MetricRecorded]) -> Iterator[Any]:
    """The clients' values, and then the round's. A mean weighs what its clients weigh together."""
    central = {(each.split, each.name): each.weight for each in points if each.client is None}
    summed: Counter[tuple[str, str]] = Counter()
    for each in points:
        if each.client is not None:
            summed[each.split, each.name] += each.weight  # type: ignore[assignment]
            yield done.round, each.split, each.client, each.name, each.value, each.weight
    for split, values in done.metrics.items():
        for name, value in values.items():
            of_clients = summed.get((split, name)) or summed[split, name.removeprefix("clients/")]
            weight = central.get((split, name), of_clients)  # type: ignore[arg-type]
            yield done.round, split, None, name, value, float(weight)
