"""A few rounds up close: when each client trained, and what became of its update."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from fedcore import events
from fedcore.cli.plugins import error_cause
from fedcore.clients import ClientId
from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.client_status import ClientRecord, Status, paces, trouble_of
from fedcore_adapters.dashboard.incidents import Incident
from fedcore_adapters.dashboard.view import View, clipped, in_natural_order

_ROUNDS = 10
_LANES = 24
_TURNS = 2000
"""No earlier round is added once this many turns are read."""
_KINDS = (events.RoundStarted, events.UpdateAccepted, events.UpdateRejected, events.ClientFailed)


class TimelineTurn(Struct, frozen=True):
    round: int
    status: Status
    start: float = 0.0
    """Seconds into the round. The log has the times of accepted updates only."""
    seconds: float = 0.0
    bytes: int = 0
    reason: str = ""


class TimelineRound(Struct, frozen=True):
    round: int
    seconds: float
    completed: bool


class _ClientTurns:
    def __init__(self) -> None:
        self.turns: list[TimelineTurn] = []
        self.record = ClientRecord()


def timeline(run: RunAggregate, last: int, view: View) -> dict[str, Any]:
    """The rounds up to `last`, and later ones if there is room, with a lane for each client.

    Where there are too many clients, those in trouble and then the slowest get the lanes.
    """
    room = min(view.columns or _ROUNDS, _ROUNDS)
    columns: list[TimelineRound] = []
    lanes: dict[ClientId, _ClientTurns] = defaultdict(_ClientTurns)
    earlier, later = range(last, 0, -1), range(last + 1, run.newest_round + 1)
    for round in [*earlier[:room], *later[:room]][:room]:
        if sum(len(lane.turns) for lane in lanes.values()) >= _TURNS:
            break
        if logged := run.store.events(*_KINDS, round=round):
            columns.append(_read(run, logged, lanes))
    wanted = list(filter(view.lists, lanes))
    shown = heapq.nlargest(_LANES, wanted, key=lambda client: lanes[client].record.concern())
    shown.sort(key=lambda client: in_natural_order(str(client)))
    return {
        "columns": sorted(columns, key=lambda column: column.round),
        "rows": [{"client": clipped(client), "turns": lanes[client].turns} for client in shown],
        "of": len(wanted),
    }


def _read(
    run: RunAggregate, logged: Sequence[events.Event], lanes: dict[ClientId, _ClientTurns]
) -> TimelineRound:
    """Add one round's turns to the lanes."""
    round, began = logged[0].round, logged[0].time
    _, timed = run.seconds.between(round, round)
    span = max(timed[0] if timed else logged[-1].time - began, 1e-6)
    updates = [event for event in logged if isinstance(event, events.UpdateAccepted)]
    for update, status in paces(updates, run.starting):
        # Another machine's clock may differ, but the turn lay within the round.
        start = max(min(update.started - began, span - update.seconds), 0.0)
        lane = lanes[update.client]
        lane.turns.append(TimelineTurn(round, status, start, update.seconds, update.bytes))
        lane.record.add(status, update)
    for event in logged:
        if isinstance(event, events.UpdateRejected | events.ClientFailed):
            lane, status = lanes[event.client], trouble_of(event)
            cause = clipped(error_cause(Incident.of(event).text), 300)
            lane.turns.append(TimelineTurn(round, status, reason=cause))
            lane.record.add(status)
    return TimelineRound(round, span, bool(timed))
