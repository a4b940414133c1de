"""Getting clients' work done: cut it into jobs, submit them, and hand back results in order.

Any worker may take any job, which balances the load, while the fixed order keeps the sum's bits.
Only a few results may wait for a slower job ahead of them, which bounds the memory.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fedcore.clients import ClientId
from fedcore.engine import scheduling
from fedcore.events import MetricRecorded
from fedcore.ports.executor import (
    Session,
    SupportsRetirement,
    SupportsSpilling,
    SupportsZeroCopy,
    overlaps,
)
from fedcore.ports.jobs import Assignment, Broadcast, Job, Kind, Outcome, Progress, Result
from fedcore.stores.log import EventLog
from fedcore.weights import Weights

LATE, SURPLUS = "it missed the round's deadline", "the round had its updates already"
STALE, UNFINISHED = "it was more than max_staleness rounds old", "the run ended before it arrived"
REMOVED, EXCLUDED = "its client was removed meanwhile", "this fork leaves its client out"
BY_DESIGN = (LATE, SURPLUS, STALE, UNFINISHED, REMOVED, EXCLUDED)
"""Why an update is left out, though nothing is wrong with it."""

_WAITING_BYTES = 256 << 20
"""Results that wait for a slower job ahead of them may hold about this much memory."""

JobSpec = tuple[Broadcast, Sequence[ClientId | None]]
"""The clients of one job, and what they start from."""


class StopRequested(BaseException):
    """The host asked the run to stop. It is no `Exception`, so that no stage can swallow it."""


@dataclass(slots=True, eq=False)
class JobGroup:
    """The jobs of one phase of a round. Their ids follow on from `first`."""

    kind: Kind
    specs: Sequence[JobSpec]
    assign: Callable[[ClientId | None], Assignment]
    collector: scheduling.ResultCollector
    first: int
    progress: list[Progress] = field(default_factory=list)
    """Held back until the group's turn, so that the log stays in the order of the rounds."""
    arrived: float = math.inf
    """The place of its last result among all that have come."""


class JobScheduler:
    def __init__(
        self, session: Session, log: EventLog, stop_now: threading.Event, model_bytes: int
    ) -> None:
        self.overlaps = overlaps(session)
        self._session = session
        self._zero_copy = session if isinstance(session, SupportsZeroCopy) else None
        self._retiring = session if isinstance(session, SupportsRetirement) else None
        self._spilling = session if isinstance(session, SupportsSpilling) else None
        self._log = log
        self._stop_now = stop_now
        self._room = _WAITING_BYTES // max(model_bytes, 1)
        self._next_id = self._arrivals = 0
        self._open: list[JobGroup] = []

    def start(
        self,
        kind: Kind,
        specs: Sequence[JobSpec],
        assign: Callable[[ClientId | None], Assignment],
        *,
        racing: bool = False,
        goal: int | None = None,
    ) -> JobGroup:
        """Set the first jobs going. If `racing`, results come as they arrive, until `goal` updates
        are accepted. `assign` must not refer to the round or to this scheduler: in a run that ends
        in mid-round, that cycle would keep the weights until a garbage collection."""
        capacity = self._session.capacity
        window = max(capacity + 1, min(8 * capacity, self._room))
        collector = scheduling.ResultCollector(len(specs), window, racing=racing, goal=goal)
        self._open.append(group := JobGroup(kind, specs, assign, collector, self._next_id))
        self._next_id += len(specs)
        self._submit(group)
        if specs:
            self._poll(0)
        return group

    def start_one(self, broadcast: Broadcast, turn: Assignment) -> JobGroup:
        return self.start("train", [(broadcast, [turn.client])], lambda client: turn)

    def results(self, group: JobGroup, deadline: float | None = None) -> Iterator[Result]:
        """Each job's result, valid until the next. Those left out of a race are rejected.

        The deadline's clock stands still while workers start, and until the central test is in.
        """
        session, collector = self._session, group.collector
        expiry, why = time.monotonic() + (deadline or math.inf), SURPLUS
        central = bool(group.specs) and group.specs[0][1][0] is None
        while not collector.closed:
            if self._stop_now.is_set():
                raise StopRequested
            self._submit(group)
            self._report(group)
            if (ready := collector.take()) is not None:
                central = central and ready != 0
                result = session.take(group.first + ready)
                collector.accept(len(result.total.clients) if result.total else 0)
                yield result
                del result  # Or two would be in memory while the next is taken.
                continue
            began, starting = time.monotonic(), central or session.starting
            self._poll(None if deadline is None else max(expiry - began, 0.05 if starting else 0))
            if starting:
                expiry += time.monotonic() - began
            elif time.monotonic() >= expiry:
                collector.expire()
                why = LATE
        self._open.remove(group)
        if late := [client for index in collector.left_out for client in group.specs[index][1]]:
            session.abandon()
            outcomes = (Outcome(client=client, status="rejected", problem=why) for client in late)
            yield Result(outcomes=tuple(outcomes))

    def first(self, groups: Sequence[JobGroup]) -> tuple[int, Result]:
        """Of groups with one job each, the place and the result of the one that ended first."""
        while min(arrivals := [group.arrived for group in groups]) == math.inf:
            if self._stop_now.is_set():
                raise StopRequested
            self._poll(None)
            for group in groups:
                self._report(group)
        (result,) = self.results(groups[place := arrivals.index(min(arrivals))])
        return place, result

    def abandon(self) -> None:
        self._session.abandon()
        self._open.clear()

    def reason_to_end(self, quorum: int) -> str | None:
        return None if self._retiring is None else self._retiring.reason_to_end(quorum)

    def retired(self) -> Sequence[ClientId]:
        return () if self._retiring is None else self._retiring.retired()

    def keep_delta(self, delta: Weights) -> Weights | None:
        """The summed delta of the last result, if the executor can spare a copy of it."""
        if self._spilling is not None:
            self._spilling.spill(delta)
            return delta
        return None if self._zero_copy is None else self._zero_copy.hand_over()

    def _submit(self, group: JobGroup) -> None:
        for index in group.collector.start():
            broadcast, clients = group.specs[index]
            assignments = tuple(map(group.assign, clients))
            self._session.submit(
                Job(
                    id=group.first + index,
                    kind=group.kind,
                    broadcast=broadcast,
                    assignments=assignments,
                )
            )

    def _poll(self, timeout: float | None) -> None:
        for news in self._session.poll(timeout):
            for group in self._open:
                if 0 <= (index := news.job - group.first) < len(group.specs):
                    if isinstance(news, Progress):
                        group.progress.append(news)
                    else:
                        group.collector.arrive(index)
                        group.arrived = self._arrivals = self._arrivals + 1

    def _report(self, group: JobGroup) -> None:
        for each in group.progress:
            point = (each.name, each.value, 1.0, each.split, each.client)
            self._log.append(MetricRecorded(*point, progress=True, round=group.specs[0][0].round))
        group.progress.clear()
