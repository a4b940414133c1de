"""Subscribers: any callable, sync or async, that takes an event."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from fedcore import events
from fedcore.events import Event

__all__ = ["Structlog", "Subscription"]


class Subscription(Struct, frozen=True):
    """A subscriber with options. A bare one gets every event from this start of the run on."""

    callback: Callable[[Any], Any]
    kinds: Sequence[type[Event]] = ()
    live: bool = False
    """Skip events when far behind, rather than read them back from the log."""
    replay: bool = False
    """On a resumed run, begin with the events of its earlier starts."""

    def __call__(self, event: Event) -> Any:
        return self.callback(event)


class Structlog:
    """Writes each event to a structlog logger, as the host has configured structlog."""

    def __init__(self, logger: Any = None) -> None:
        import structlog

        self._logger = logger or structlog.get_logger("fedcore")

    def __call__(self, event: Event) -> None:
        fields = events.as_dict(event)
        write = getattr(self._logger, _LEVELS.get(type(event), "info"))
        # structlog's own name for the message is "event", which a host's event may use too.
        write(fields.pop("kind"), **{"event_" if k == "event" else k: v for k, v in fields.items()})


_LEVELS: dict[type[Event], str] = {
    events.MetricRecorded: "debug",
    events.UpdateAccepted: "debug",
    events.RoundTimed: "debug",
    events.UpdateRejected: "warning",
    events.ClientFailed: "warning",
    events.StateDamaged: "warning",
    events.SubscriberFailed: "warning",
    events.WarningRaised: "warning",
}
