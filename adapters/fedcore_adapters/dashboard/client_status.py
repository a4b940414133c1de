"""What became of a client's turn in a round: in time, straggling, rejected or failed."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from fedcore.events import ClientFailed, UpdateAccepted, UpdateRejected
from fedcore.harness import STRAGGLES_AT

_JITTER_SECONDS = 0.05
_MAX_TEXT = 4000


class Incident(Struct, frozen=True):
    round: int
    kind: Literal["rejected", "failed", "skipped", "recovered", "subscriber"]
    who: str
    reason: str
    detail: str = ""

    @classmethod
    def of(cls, event: UpdateRejected | ClientFailed) -> "Incident":
        if isinstance(event, UpdateRejected):
            return cls(event.round, "rejected", str(event.client), event.reason[:_MAX_TEXT])
        reason, detail = split_error(event.error)
        where = "" if event.split == "train" else f"In its {event.split}: "
        return cls(event.round, "failed", str(event.client), where + reason, detail)


def split_error(error: str) -> tuple[str, str]:
    """A traceback's last line, and the end of the whole if there is more to it."""
    before, _, last = error.strip().rpartition("\n")
    return last[:_MAX_TEXT], error[-_MAX_TEXT:] if before else ""


def straggling_above(updates: Sequence[UpdateAccepted]) -> float:
    """The seconds beyond which one of a round's updates counts as a straggler's."""
    if not updates:
        return math.inf
    median = statistics.median_low([update.seconds for update in updates])
    return max(STRAGGLES_AT * median, median + _JITTER_SECONDS)
