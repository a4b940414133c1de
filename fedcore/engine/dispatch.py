"""Getting clients' work done: cut it into jobs, submit them, and hand back results in order."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fedcore import rules
from fedcore.clients import ClientId
from fedcore.events import MetricRecorded
from fedcore.ports.executor import Donor, Session
from fedcore.ports.jobs import Assignment, Broadcast, Job, Kind, Outcome, Progress, Result
from fedcore.stores.log import Log
from fedcore.weights import Weights

_WAITING_BYTES = 256 << 20
"""Results that wait for a slower job ahead of them may hold about this much memory."""

Share = tuple[Broadcast, Sequence[ClientId | None]]
"""The clients of one job, and what they start from."""


class Halted(BaseException):
    """The host asked the run to stop. It is no `Exception`, so that no stage can swallow it."""


@dataclass(slots=True, eq=False)
class Batch:
    """The jobs of one phase of a round. Their ids follow on from `first`."""

    kind: Kind
    shares: Sequence[Share]
    assign: Callable[[ClientId | None], Assignment]
    gathering: rules.Gathering
    first: int
    progress: list[Progress] = field(default_factory=list)
    """Held back until the batch's turn, so that the log stays in the order of the rounds."""


class Dispatch:
    def __init__(self, session: Session, log: Log, halt: threading.Event, model_bytes: int) -> None:
        self.overlaps: bool = getattr(session, "overlaps", False)
        self._session = session
        self._donor = session if isinstance(session, Donor) else None
        self._log = log
        self._halt = halt
        self._room = _WAITING_BYTES // max(model_bytes, 1)
        self._next_id = 0
        self._open: list[Batch] = []

    def start(
        self,
        kind: Kind,
        shares: Sequence[Share],
        assign: Callable[[ClientId | None], Assignment],
        *,
        racing: bool = False,
        goal: int | None = None,
    ) -> Batch:
        """Set the first jobs going. If `racing`, results come as they arrive, until `goal` updates
        are accepted."""
        capacity = self._session.capacity
        window = max(capacity + 1, min(8 * capacity, self._room))
        gathering = rules.Gathering(len(shares), window, racing=racing, goal=goal)
        self._open.append(batch := Batch(kind, shares, assign, gathering, self._next_id))
        self._next_id += len(shares)
        self._submit(batch)
        if shares:
            self._poll(0)
        return batch

    def results(self, batch: Batch, deadline: float | None = None) -> Iterator[Result]:
        """Each share's result, valid until the next. Those left out of a race are rejected."""
        session, gathering = self._session, batch.gathering
        expiry, why = time.monotonic() + (deadline or math.inf), "the round had its updates already"
        while not gathering.closed:
            if self._halt.is_set():
                raise Halted
            self._submit(batch)
            self._report(batch)
            if (ready := gathering.take()) is not None:
                result = session.take(batch.first + ready)
                gathering.accept(len(result.total.clients) if result.total else 0)
                yield result
                continue
            began, starting = time.monotonic(), session.starting
            self._poll(None if deadline is None else max(expiry - began, 0.05 if starting else 0))
            if starting:
                expiry += time.monotonic() - began
            elif time.monotonic() >= expiry:
                gathering.expire()
                why = "it missed the round's deadline"
        self._open.remove(batch)
        if late := [client for index in gathering.left_out for client in batch.shares[index][1]]:
            session.abandon()
            outcomes = (Outcome(client=client, status="rejected", problem=why) for client in late)
            yield Result(outcomes=tuple(outcomes))

    def keep_delta(self) -> Weights | None:
        """The summed delta of the last result, if the executor can spare a copy of it."""
        return None if self._donor is None else self._donor.hand_over()

    def _submit(self, batch: Batch) -> None:
        for index in batch.gathering.start():
            broadcast, clients = batch.shares[index]
            assignments = tuple(map(batch.assign, clients))
            self._session.submit(
                Job(
                    id=batch.first + index,
                    kind=batch.kind,
                    broadcast=broadcast,
                    assignments=assignments,
                )
            )

    def _poll(self, timeout: float | None) -> None:
        for news in self._session.poll(timeout):
            for batch in self._open:
                if 0 <= (index := news.job - batch.first) < len(batch.shares):
                    if isinstance(news, Progress):
                        batch.progress.append(news)
                    else:
                        batch.gathering.arrive(index)

    def _report(self, batch: Batch) -> None:
        for each in batch.progress:
            point = (each.name, each.value, 1.0, each.split, each.client)
            self._log.append(MetricRecorded(*point, progress=True, round=batch.shares[0][0].round))
        batch.progress.clear()
