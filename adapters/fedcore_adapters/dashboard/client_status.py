"""What became of each client's turns, and which clients need a look first."""

import math
import statistics
from collections.abc import Collection, Iterator
from typing import Literal

from msgspec import Struct

from fedcore.cli.plugins import BY_DESIGN
from fedcore.events import ClientFailed, UpdateAccepted, UpdateRejected
from fedcore.harness import STRAGGLES_AT

Status = Literal["accepted", "starting", "straggled", "unused", "rejected", "failed", "untested"]
"""An update is "starting" if its time includes its worker's start, and "unused" if it was left out
though nothing was wrong with it. "untested" is a failed test, which costs no update."""

_JITTER_SECONDS = 0.05


class ClientRecord(Struct, gc=False):
    """One client's turns. `accepted` includes those that were starting or straggled."""

    accepted: int = 0
    starting: int = 0
    straggled: int = 0
    unused: int = 0
    rejected: int = 0
    failed: int = 0
    untested: int = 0
    seconds: float = 0.0
    """Of the accepted turns that were not starting."""
    bytes: int = 0

    def add(self, status: Status, update: UpdateAccepted | None = None) -> None:
        if status != "accepted":
            setattr(self, status, getattr(self, status) + 1)
        if update is not None:
            self.accepted += 1
            self.bytes += update.bytes
            self.seconds += 0 if status == "starting" else update.seconds

    def concern(self) -> tuple[float, ...]:
        """A sort key in which no amount of slowness outweighs one failure."""
        mean = self.seconds / max(self.accepted - self.starting, 1)
        return self.failed + self.rejected, self.untested, self.straggled + self.unused, mean


def trouble_of(event: UpdateRejected | ClientFailed) -> Status:
    if isinstance(event, UpdateRejected):
        return "unused" if event.reason in BY_DESIGN else "rejected"
    return "failed" if event.split == "train" else "untested"


def paces(
    updates: Collection[UpdateAccepted], starting: Collection[int]
) -> Iterator[tuple[UpdateAccepted, Status]]:
    """Judge one round's updates against its median. `starting` holds events' `seq`."""
    times = [update.seconds for update in updates if update.seq not in starting]
    median = statistics.median_low(times) if times else math.inf
    limit = max(STRAGGLES_AT * median, median + _JITTER_SECONDS)
    for update in updates:
        if update.seq in starting:
            yield update, "starting"
        else:
            yield update, "straggled" if update.seconds > limit else "accepted"
