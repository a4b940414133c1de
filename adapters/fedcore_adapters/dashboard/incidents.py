"""What went wrong in a run, with one entry for each cause however often it came."""

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from fedcore import events
from fedcore.cli.plugins import error_cause
from fedcore.stores import Store
from fedcore_adapters.dashboard.client_status import trouble_of
from fedcore_adapters.dashboard.view import clipped, listed

_GROUPS = 30
_NUMBERED = re.compile(r"[\w.+-]*\d[\w.+-]*")
_FRAME = re.compile(r'File ".*", line \d+')


class Incident(NamedTuple):
    kind: str
    who: str
    text: str

    @classmethod
    def of(cls, event: events.Event) -> "Incident":
        match event:
            case events.UpdateRejected():
                return cls(trouble_of(event), str(event.client), event.reason)
            case events.ClientFailed():
                return cls(trouble_of(event), str(event.client), event.error)
            case events.SubscriberFailed():
                return cls("subscriber", event.subscriber, event.error)
            case events.StateDamaged():
                return cls("recovered", "", event.problem)
        assert isinstance(event, events.RoundCompleted)
        return cls("skipped", "", event.skipped or "")

    def signature(self) -> tuple[str, ...]:
        """Repeats come from one place, and differ only in numbers and in the client's name."""
        cause = error_cause(self.text)[:1000]
        cause = re.sub(rf"(?<!\w){re.escape(self.who)}(?!\w)", "0", cause) if self.who else cause
        return self.kind, _NUMBERED.sub("0", cause), *_FRAME.findall(self.text)[-1:]


class _Occurrence(NamedTuple):
    round: int
    seq: int
    who: str


class IncidentGroups:
    """The texts stay in the log, from which the few that are shown are read again."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], list[_Occurrence]] = defaultdict(list)

    def add(self, event: events.Event) -> None:
        incident = Incident.of(event)
        self._groups[incident.signature()].append(_Occurrence(event.round, event.seq, incident.who))

    def between(self, first: int, last: int, store: Store) -> dict[str, Any]:
        """The groups of these rounds, with the cause that began last at the top."""
        places: Counter[str] = Counter()
        ranked = []
        for group in self._groups.values():
            if within := [each for each in group if first <= each.round <= last]:
                # Each client gets a row before any gets a second, so none can crowd out the rest.
                places[within[0].who] += 1
                ranked.append((places[within[0].who], -len(within), group[0].seq, within))
        shown = sorted(sorted(ranked)[:_GROUPS], key=lambda entry: -entry[3][0].seq)
        rows = [_row(key, within, store) for _, _, key, within in shown]
        return {"rows": list(filter(None, rows)), "of": len(ranked)}


def explained(text: str) -> dict[str, str]:
    """An error's cause, and its whole text if there is more to it."""
    cause = clipped(error_cause(text), 400)
    return {"cause": cause, "detail": "" if cause == text.strip() else clipped(text.strip(), 8000)}


def _row(key: int, group: list[_Occurrence], store: Store) -> dict[str, Any] | None:
    # The first one is the example, so that the text does not change while it is read.
    found = store.events(after=group[0].seq - 1, limit=1)
    if not found or found[0].seq != group[0].seq:  # Recovery has just voided it.
        return None
    incident = Incident.of(found[0])
    return {
        "key": key,
        "kind": incident.kind,
        "count": len(group),
        "first": group[0].round,
        "last": group[-1].round,
        "who": listed(dict.fromkeys(each.who for each in group)),
        **explained(incident.text),
    }
