"""Issuing a run's warnings: in its log, and through Python's `warnings`."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable

from msgspec import structs

from fedcore.errors import FedcoreWarning, WarningAsError
from fedcore.events import Event, SubscriberFailed, WarningRaised
from fedcore.ports.jobs import Notice
from fedcore.work.failures import error_cause, is_library

_MOST_OF_A_CODE = 10
_MOST = 100

Origin = tuple[str, int]


def origin() -> Origin:
    """The caller's own file and line, which Python shows beside a warning."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        is_library(frame.f_code.co_filename) or frame.f_code.co_filename == "<string>"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class WarningChannel:
    """Issues each cause once, from any thread."""

    def __init__(self, *, strict: bool, origin: Origin, muted: bool = False) -> None:
        self._muted = muted
        self._strict = strict
        self._origin = origin
        self._lock = threading.Lock()
        self._issued: dict[tuple[str, str], WarningRaised] = {}
        self._counts: Counter[str] = Counter()
        self._logged: dict[tuple[str, str], WarningRaised] = {}
        self._append: Callable[[Event], None] = lambda event: None
        self._fatal: WarningRaised | None = None
        self.round = 0

    def open(
        self, append: Callable[[Event], None], earlier: list[WarningRaised], round: int
    ) -> None:
        """What `earlier` starts of the run have logged is not logged again."""
        self._append, self.round = append, round
        self._logged = {(each.code, each.subject): each for each in earlier}

    def all(self) -> tuple[WarningRaised, ...]:
        with self._lock:
            return tuple((self._logged | self._issued).values())

    def warn(self, notice: Notice) -> None:
        key = notice.code, notice.subject
        with self._lock:
            full = self._counts[notice.code] >= _MOST_OF_A_CODE or len(self._issued) >= _MOST
            if key in self._issued or full or self._muted:
                return
            # A site's text may be in it, and Python prints it to a terminal.
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in notice.message)
            event = WarningRaised(notice.code, text, notice.subject, round=self.round)
            self._issued[key] = event
            self._counts[notice.code] += 1
        if key not in self._logged:
            self._append(event)
        try:
            if not self._strict:
                warning = FedcoreWarning(text, notice.code)
                warnings.warn_explicit(warning, FedcoreWarning, *self._origin, module="fedcore")
                return
        except FedcoreWarning:  # The host's filter makes it an error.
            pass
        self._fatal = self._fatal or structs.replace(event)

    def subscriber_failed(self, event: SubscriberFailed) -> None:
        self._append(structs.replace(event, round=self.round))
        cause = error_cause(event.error)[:500]
        message = (
            f"{event.subscriber} failed, so it may miss part of the run: {cause}. Mend it; the "
            "SubscriberFailed event has the traceback."
        )
        self.warn(Notice("subscriber-failed", message, event.subscriber))

    def raise_if_strict(self) -> None:
        """Raise the first warning, if warnings are errors. Call it where the run can end
        cleanly."""
        if (event := self._fatal) is not None:
            raise WarningAsError(event.message, event.code)
