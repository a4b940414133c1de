"""A few rounds up close: when each client trained, and what became of its update."""

import heapq
from collections import defaultdict
from typing import Any

from msgspec import Struct

from fedcore import events
from fedcore.stores import Store
from fedcore_adapters.dashboard.client_status import Incident, straggling_above

_ROUNDS = 10
_LANES = 24
_TURNS = 2000
"""No earlier round is added once this many turns are read."""
_KINDS = (
    events.RoundStarted,
    events.UpdateAccepted,
    events.UpdateRejected,
    events.ClientFailed,
    events.RoundCompleted,
)


class TimelineTurn(Struct, frozen=True):
    round: int
    status: str
    start: float = 0.0
    """Seconds into the round. The log has no times of a turn that was rejected or failed."""
    seconds: float = 0.0
    bytes: int = 0
    reason: str = ""


class TimelineRound(Struct, frozen=True):
    round: int
    seconds: float
    completed: bool


def timeline(store: Store, last: int, newest: int) -> dict[str, Any]:
    """The rounds up to `last`, and on to `newest` if there is room, with a lane for each client.

    Where there are too many clients, those in trouble and the slowest get the lanes.
    """
    columns: list[TimelineRound] = []
    lanes: dict[str, list[TimelineTurn]] = defaultdict(list)
    for round in [*range(last, 0, -1)[:_ROUNDS], *range(last + 1, newest + 1)[:_ROUNDS]][:_ROUNDS]:
        if sum(map(len, lanes.values())) >= _TURNS:
            break
        if (column := _read(store, round, lanes)) is not None:
            columns.append(column)
    shown = heapq.nlargest(_LANES, lanes, key=lambda client: _concern(lanes[client]))
    return {
        "columns": sorted(columns, key=lambda column: column.round),
        "lanes": [{"client": client, "turns": lanes[client]} for client in shown],
        "clients": len(lanes),
    }


def _read(store: Store, round: int, lanes: dict[str, list[TimelineTurn]]) -> TimelineRound | None:
    """Add the round's turns to the lanes."""
    logged = store.events(*_KINDS, round=round)
    if not logged:
        return None
    began, span = logged[0].time, max(logged[-1].time - logged[0].time, 1e-6)
    updates = [event for event in logged if isinstance(event, events.UpdateAccepted)]
    limit = straggling_above(updates)
    for update in updates:
        # Another machine's clock may differ, but the turn lay within the round.
        start = max(min(update.started - began, span - update.seconds), 0.0)
        status = "straggled" if update.seconds > limit else "accepted"
        lanes[str(update.client)].append(
            TimelineTurn(round, status, start, update.seconds, update.bytes)
        )
    for event in logged:
        if isinstance(event, events.UpdateRejected | events.ClientFailed):
            incident = Incident.of(event)
            lanes[incident.who].append(
                TimelineTurn(round, incident.kind, reason=incident.reason[:300])
            )
    return TimelineRound(round, span, isinstance(logged[-1], events.RoundCompleted))


def _concern(turns: list[TimelineTurn]) -> tuple[int, float]:
    troubles = sum(turn.status != "accepted" for turn in turns)
    return troubles, max(turn.seconds for turn in turns)
