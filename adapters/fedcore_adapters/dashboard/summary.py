"""What the page shows of an aggregate. Its size does not grow with rounds, clients or metrics."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore_adapters.dashboard.aggregate import ClientRecord, RunAggregate
from fedcore_adapters.dashboard.series import Series

_LEADING = 2
"""So many metrics are drawn first, whatever the filter."""
_CHARTS = 12
_ROWS = 8
_FIRST = {"accuracy": 0, "loss": 1}


class View(Struct, frozen=True):
    """The part of a run that the reader chose."""

    first: int
    last: int
    match: str
    """Of the other metrics, only those with this in their names are drawn."""


def summarize(aggregate: RunAggregate, view: View) -> dict[str, Any]:
    started, privacy = aggregate.started, aggregate.privacy
    assert started is not None
    names = _metric_names(aggregate)
    others = [name for name in names[_LEADING:] if view.match.lower() in name.lower()]
    return {
        "name": aggregate.store.path.name if aggregate.store.path else "run in memory",
        "rounds": aggregate.planned,
        "population": aggregate.population,
        "seed": started.seed,
        "settings": {
            key: str(value) for key, value in (started.strategy | started.context).items()
        },
        "starts": aggregate.starts,
        "error": aggregate.finished and aggregate.finished.error,
        "completed": aggregate.completed,
        "elapsed": aggregate.elapsed,
        "total": aggregate.total,
        "headline": _headline(aggregate, names),
        "privacy": privacy and {"epsilon": privacy.epsilon, "delta": privacy.delta},
        "charts": list(_charts(aggregate, names[:_LEADING], others[:_CHARTS], view)),
        "hidden": max(len(others) - _CHARTS, 0),
        "seen": len(aggregate.clients),
        "clients": [
            {"name": str(client), **structs.asdict(record)}
            for client, record in heapq.nlargest(_ROWS, aggregate.clients.items(), key=_concern)
        ],
        "kept": len(aggregate.checkpoints),
        "checkpoints": [
            {"round": each.round, "bytes": each.bytes, "path": each.path}
            for each in islice(reversed(aggregate.checkpoints.values()), _ROWS)
        ],
        "warnings": [
            {"round": each.round, "code": each.code, "message": each.message}
            for each in aggregate.warnings
        ],
        "incidents": list(reversed(aggregate.incidents)),
    }


def _metric_names(aggregate: RunAggregate) -> list[str]:
    repeated = "epsilon" if aggregate.privacy else None  # It has a chart of its own.
    names = [name for name in aggregate.metrics if name != repeated]
    return sorted(names, key=lambda name: _FIRST.get(name, len(_FIRST)))


def _headline(aggregate: RunAggregate, names: list[str]) -> dict[str, Any] | None:
    for split in ("test", "val", "train"):
        for name in names:
            if (series := aggregate.metrics[name].get(split)) is not None:
                return {
                    "name": f"{split.title()} {name}",
                    "value": series.last,
                    "round": series.rounds[-1],
                }
    return None


def _charts(
    aggregate: RunAggregate, leading: list[str], others: list[str], view: View
) -> Iterator[dict[str, Any]]:
    def chart(title: str, unit: str, lines: Mapping[str, Series]) -> dict[str, Any]:
        drawn = {label: series.outline(view.first, view.last) for label, series in lines.items()}
        return {"title": title, "unit": unit, "lines": drawn}

    for name in leading:
        yield chart(name, "number", aggregate.metrics[name])
    if aggregate.privacy:
        yield chart("Privacy spent", "number", {"ε": aggregate.epsilon})
    yield chart("Uploaded", "bytes", {"total": aggregate.uploaded})
    yield chart("Round time", "seconds", {"round": aggregate.seconds})
    if aggregate.total.rejected or aggregate.total.failed:
        yield chart("Updates left out", "count", {"clients": aggregate.left_out})
    for name, series in islice(aggregate.settings.items(), _CHARTS):
        yield chart(name, "number", {"setting": series})
    for name in others:
        yield chart(name, "number", aggregate.metrics[name])


def _concern(entry: tuple[ClientId, ClientRecord]) -> tuple[int, float]:
    _, record = entry
    troubles = record.rejected + record.failed + record.straggled
    return troubles, record.seconds / max(record.accepted, 1)
