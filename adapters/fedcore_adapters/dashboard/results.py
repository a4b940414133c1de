"""The tables of results: each client's own metrics, and what a study found."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from fedcore import events
from fedcore.clients import ClientId
from fedcore.errors import RunDamaged
from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.view import ROWS, View, clipped, in_natural_order

_LOOK_BACK = 10
"""Rounds that are searched for a client that the newest one lacks."""
_POINTS = 10_000
"""No earlier round is searched once this many values are read."""
_COLUMNS = 6
_STUDY_ROWS, _STUDY_COLUMNS = 500, 30
_SPLITS = ("test", "val", "train")
_USUAL = {"accuracy": 0, "loss": 1, "clients/accuracy": 2, "clients/loss": 3}

MetricKey = tuple[str, str]
"""The split and the name."""


def by_interest(metric: MetricKey) -> tuple[int, int]:
    """A sort key: tests before training, and the accuracy and the loss before the rest."""
    split, name = metric
    return _SPLITS.index(split), _USUAL.get(name, len(_USUAL))


def client_results(run: RunAggregate, last: int, view: View) -> dict[str, Any]:
    """Each client's newest test up to round `last`, or else its newest training metrics."""
    rounds = run.tested.between(0, last)[0] or run.seconds.between(0, last)[0]
    newest: dict[ClientId, dict[MetricKey, events.MetricRecorded]] = {}
    read = 0
    for round in [] if run.is_study else reversed(rounds[-_LOOK_BACK:]):
        points = run.store.events(events.MetricRecorded, round=round)
        found: dict[ClientId, dict[MetricKey, events.MetricRecorded]] = defaultdict(dict)
        for point in points:
            if point.client is not None and not point.progress and view.lists(point.client):
                found[point.client][point.split, point.name] = point
        for client, own in found.items():
            if client not in newest or _leading(own) < _leading(newest[client]):
                newest[client] = own
        if (read := read + len(points)) > _POINTS:
            break
    columns = sorted({key: 0 for own in newest.values() for key in own}, key=by_interest)[:_COLUMNS]
    worst = sorted(newest, key=lambda client: _merit(newest[client].get(columns[0])))[:ROWS]
    rows = []
    for client in sorted(worst, key=lambda client: in_natural_order(str(client))):
        lead = (own := newest[client])[min(own, key=by_interest)]
        values = {" ".join(key): own[key].value for key in columns if key in own}
        row = {"client": clipped(client), "round": lead.round, "examples": lead.weight}
        rows.append(row | {"values": values})
    return {"columns": [" ".join(key) for key in columns], "rows": rows, "of": len(newest)}


def _leading(own: dict[MetricKey, events.MetricRecorded]) -> int:
    return min(_SPLITS.index(split) for split, _ in own)


def _merit(point: events.MetricRecorded | None) -> float:
    """Only a loss is known to be better when it is lower."""
    if point is None or math.isnan(point.value):
        return -math.inf
    return -point.value if point.name == "loss" else point.value


class _StudyTableFile(Struct):
    format: Literal[1]
    title: str
    cells: list[list[str]]
    notes: list[str]


def study_file(run: RunAggregate) -> Path | None:
    """A study writes it just after its last event."""
    file = run.store.path / "table.json" if run.store.path and run.is_study else None
    return file if file and file.exists() else None


def study_table(file: Path) -> dict[str, Any]:
    try:
        table = msgspec.json.decode(file.read_bytes(), type=_StudyTableFile)
    except msgspec.MsgspecError as error:
        raise RunDamaged(
            f"{file} is damaged or from a newer fedcore ({error}). "
            "Run the study again to write it, or upgrade."
        ) from None
    cells = [list(map(clipped, row[:_STUDY_COLUMNS])) for row in table.cells[: _STUDY_ROWS + 1]]
    notes = [clipped(note, 1000) for note in table.notes[:ROWS]]
    if len(table.cells) > len(cells) or any(len(row) > _STUDY_COLUMNS for row in table.cells):
        notes.append(f"This is only part of the table. All of it is in {file.name}.")
    return {"title": clipped(table.title), "cells": cells, "notes": notes}
