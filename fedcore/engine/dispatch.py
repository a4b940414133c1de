"""Getting clients' work done: cut it into jobs, submit them, and hand back results in order."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from fedcore import rules
from fedcore.clients import ClientId
from fedcore.events import MetricRecorded
from fedcore.ports.executor import Session
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Outcome, Result
from fedcore.stores.log import Log

_WAITING_BYTES = 256 << 20
"""Results that wait for a slower job ahead of them may hold about this much memory."""

Share = tuple[Broadcast, Sequence[ClientId | None]]
"""The clients of one job, and what they start from."""


class Halted(BaseException):
    """The host asked the run to stop. It is no `Exception`, so that no stage can swallow it."""


class Dispatch:
    def __init__(self, session: Session, log: Log, halt: threading.Event, model_bytes: int) -> None:
        self._session = session
        self._log = log
        self._halt = halt
        self._room = _WAITING_BYTES // max(model_bytes, 1)
        self._ids = itertools.count()

    def run(
        self,
        kind: Literal["train", "test", "ask"],
        shares: Sequence[Share],
        assign: Callable[[ClientId | None], Assignment],
        *,
        goal: int | None = None,
        deadline: float | None = None,
    ) -> Iterator[Result]:
        """Each share's result, valid until the next. With a `goal` of accepted updates or a
        `deadline` in seconds, they come as they arrive, and those left out are rejected."""
        session, capacity = self._session, self._session.capacity
        window = max(capacity + 1, min(8 * capacity, self._room))
        racing = goal is not None or deadline is not None
        gathering = rules.Gathering(len(shares), window, racing=racing, goal=goal)
        ids = [next(self._ids) for _ in shares]
        expiry, expired = time.monotonic() + (deadline or math.inf), False
        while not gathering.closed:
            if self._halt.is_set():
                raise Halted
            for index in gathering.start():
                broadcast, clients = shares[index]
                assignments = tuple(map(assign, clients))
                session.submit(
                    Job(id=ids[index], kind=kind, broadcast=broadcast, assignments=assignments)
                )
            if (ready := gathering.take()) is not None:
                result = session.take(ids[ready])
                gathering.accept(len(result.total.clients) if result.total else 0)
                yield result
                continue
            began, starting = time.monotonic(), session.starting
            wait = None if deadline is None else max(expiry - began, 0.05 if starting else 0)
            for news in session.poll(wait):
                if isinstance(news, Finished):
                    gathering.arrive(news.job - ids[0])
                else:
                    point = (news.name, news.value, 1.0, news.split, news.client)
                    self._log.append(
                        MetricRecorded(*point, progress=True, round=shares[0][0].round)
                    )
            if starting:
                expiry += time.monotonic() - began
            elif time.monotonic() >= expiry:
                gathering.expire()
                expired = True
        if late := gathering.left_out:
            session.abandon()
            why = (
                "it missed the round's deadline" if expired else "the round had its updates already"
            )
            clients = [client for index in late for client in shares[index][1]]
            yield Result(
                outcomes=tuple(Outcome(client=c, status="rejected", problem=why) for c in clients)
            )
