"""Ready-made subscribers, and options for your own. Pass a list of them as `subscribers=`.

A subscriber is any callable that takes an event. An async one runs in the host's event loop, and a
sync one on a thread, where it may block. Neither slows the run. One that raises is detached and
logged as `SubscriberFailed`.

A run that ends normally waits for its subscribers to catch up. It gives up, with a warning, on one
that is stuck in a call for 15 seconds, or for 3 when the run's block is left early.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TextIO

from msgspec import Struct

from fedcore import events
from fedcore.errors import InvalidInput
from fedcore.events import Event

__all__ = ["ProgressBar", "Structlog", "Subscription"]


class Subscription(Struct, frozen=True):
    """A subscriber with options. Without them, it gets every event from this start of the run on.

    A subscriber can also bring its own, in an attribute named `subscription`.
    """

    callback: Callable[[Any], Any]
    kinds: Sequence[type[Event]] = ()
    """The event classes that it gets. The default is all."""
    live: bool = False
    """Skip events when far behind, rather than read them back from the log."""
    replay: bool = False
    """On a resumed run, begin with the events of its earlier starts."""

    def __post_init__(self) -> None:
        if not callable(self.callback):
            raise InvalidInput(f"{self.callback!r} is not callable. Pass a function of an event.")
        if isinstance(self.kinds, type):
            raise InvalidInput(f"kinds= takes a list. Pass [{self.kinds.__name__}].")

    def __call__(self, event: Event) -> Any:
        return self.callback(event)


class ProgressBar:
    """Draws one line with the rounds, the time left and the metrics, in a notebook or a terminal.

    Args:
        file: Where to draw. The default is standard error.
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file
        self._bar: Any = None

    @property
    def subscription(self) -> Subscription:
        """The kinds of event that the bar needs."""
        kinds = events.RunStarted, events.RunConfigured, events.RoundCompleted, events.RunFinished
        return Subscription(self, kinds)

    def __call__(self, event: Event) -> None:
        from tqdm import tqdm

        match event:
            case events.RunStarted():
                self._bar = tqdm(
                    total=event.rounds, initial=event.round, unit="round", file=self._file
                )
            case events.RunConfigured():
                self._bar.total = event.settings.get("rounds", self._bar.total)
            case events.RoundCompleted():
                splits = reversed(event.metrics.items())
                shown = (
                    f"{split} {n}={v:.4g}" for split, named in splits for n, v in named.items()
                )
                text = ", ".join(islice(shown, 3))
                self._bar.set_postfix_str("".join(filter(str.isprintable, text)), refresh=False)
                self._bar.update()
            case events.RunFinished():
                self._bar.close()


class Structlog:
    """Writes each event through structlog, as the host has configured that.

    Failures and warnings have the level `warning`. Single metrics, accepted updates and timings
    have `debug`, and all else has `info`.

    Args:
        logger: The default is `structlog.get_logger("fedcore")`.
    """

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
