"""The session of `Processes`: keep workers fed, and replace those that die or hang."""

import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fedcore.clients import ClientId
from fedcore.errors import RunFailed
from fedcore.executors.job_buffers import Mailroom, Ticket
from fedcore.executors.protocol import JobDone, JobProgress, WorkerError, WorkerReady
from fedcore.executors.worker_process import WorkerProcess
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Finished, Job, Progress, Result
from fedcore.weights import Weights
from fedcore.work.examples import length_of
from fedcore.work.failures import timed_out

_PATROL = 0.05
"""Seconds between looks for workers that hang, or that died without closing their socket."""
_GRACE = 1.0
"""Seconds that an abandoned job may run on, since a new worker takes longer than that to start."""
_ATTEMPTS = 3


@dataclass(slots=True, eq=False)
class _Seat:
    child: WorkerProcess
    tickets: deque[Ticket] = field(default_factory=deque)
    broadcast: bytes | None = None
    replacement: bool = False
    false_starts: int = 0


class ProcessPool:
    overlaps = True

    def __init__(
        self,
        size: int,
        spawn: Callable[[int], WorkerProcess],
        mailroom: Mailroom,
        setup: WorkerConfig,
    ) -> None:
        self.capacity = size
        self._spawn = spawn
        self._mailroom = mailroom
        self._timeout = setup.client_timeout
        self._clients = setup.clients
        self._lengths: dict[ClientId | None, int] = {}
        self._seats: list[_Seat] = []
        self._queue: deque[Ticket] = deque()
        self._finished: dict[int, Ticket] = {}
        self._taken: Ticket | None = None
        self._news: list[Progress | Finished] = []
        self._next_patrol = 0.0
        self._selector = selectors.DefaultSelector()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def start(self) -> None:
        for index in range(self.capacity):
            self._seats.append(seat := _Seat(self._spawn(index)))
            self._selector.register(seat.child.socket, selectors.EVENT_READ, seat)

    @property
    def starting(self) -> bool:
        return not all(seat.child.ready for seat in self._seats)

    def submit(self, job: Job) -> None:
        ticket = Ticket(job, self._rows(job))
        self._queue.insert(sum(each.rows >= ticket.rows for each in self._queue), ticket)

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        self._release_taken()
        self._dispatch()
        wait = _PATROL if timeout is None else min(timeout, _PATROL)
        for key, _ in self._selector.select(wait):
            if key.data is None:
                self._bell.recv(4096)
            else:
                self._hear(key.data)
        due = time.monotonic() >= self._next_patrol
        if due or any(seat.child.hung_up for seat in self._seats):
            self._patrol()
        self._dispatch()
        news, self._news = self._news, []
        return news

    def take(self, job: int) -> Result:
        self._release_taken()
        self._taken = self._finished.pop(job)
        return self._mailroom.result(self._taken)

    def hand_over(self) -> Weights | None:
        return None if self._taken is None else self._mailroom.hand_over(self._taken)

    def abandon(self) -> None:
        for ticket in (*self._queue, *self._finished.values()):
            self._mailroom.release(ticket)
        self._queue.clear()
        self._finished.clear()
        for seat in self._seats:
            for ticket in seat.tickets:
                ticket.drop_at = ticket.drop_at or time.monotonic() + _GRACE

    def wake(self) -> None:
        with suppress(OSError):
            self._clapper.send(b"\0")

    def close(self) -> None:
        for seat in self._seats:
            seat.child.kill()
        for seat in self._seats:
            seat.child.reap()
            seat.child.close()
            seat.tickets.clear()
        self.abandon()
        self._release_taken()
        self._mailroom.clear()
        self._selector.close()
        self._bell.close()
        self._clapper.close()

    def _rows(self, job: Job) -> float:
        if job.kind != "train":
            return math.inf  # The round's commit waits for it.
        if type(self._clients) is not dict:  # Asking a lazy mapping would load the data.
            return 0
        for each in job.assignments:
            if each.client not in self._lengths:
                self._lengths[each.client] = length_of(self._clients[each.client].train) or 0
        return sum(self._lengths[each.client] for each in job.assignments)

    def _release_taken(self) -> None:
        if self._taken is not None:
            self._mailroom.release(self._taken)
            self._taken = None

    def _dispatch(self) -> None:
        seats = [seat for seat in self._seats if seat.child.ready or not seat.replacement]
        while self._queue and seats:
            seat = min(seats, key=lambda each: len(each.tickets))
            # A second job in a worker's socket saves it a wait, but may get stuck behind a slow
            # client. So it is only for large cohorts, and not for a round's last jobs.
            ahead = len(self._queue) > len(seats) and len(self._queue[0].job.assignments) > 1
            if len(seat.tickets) > ahead:
                break
            ticket = self._queue.popleft()
            seat.tickets.append(ticket)
            seat.child.send(order := self._mailroom.order(ticket, seat.broadcast))
            seat.broadcast = order.broadcast or seat.broadcast
        for seat in self._seats:
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE * seat.child.has_unsent)
            self._selector.modify(seat.child.socket, wanted, seat)

    def _hear(self, seat: _Seat) -> None:
        seat.child.flush()
        for report in seat.child.receive():
            wanted = bool(seat.tickets) and seat.tickets[0].drop_at is None
            match report:
                case WorkerReady():
                    seat.child.ready, seat.false_starts = True, 0
                case JobProgress(progress) if wanted and progress.job == seat.tickets[0].job.id:
                    self._news.append(progress)
                case JobDone() if wanted:
                    self._finished[report.job] = ticket = seat.tickets.popleft()
                    ticket.report = report
                    self._news.append(Finished(report.job))
                case JobDone():
                    self._mailroom.release(seat.tickets.popleft())
                case WorkerError(error):
                    raise RunFailed(
                        "A worker process cannot run this task. Mend the error below, or pass "
                        f"executor=executors.InProcess().\n\n{error}"
                    )

    def _patrol(self) -> None:
        now = time.monotonic()
        self._next_patrol = now + _PATROL
        for seat in self._seats:
            dead = seat.child.is_dead()
            job, position, running = seat.child.status()
            drop_at = seat.tickets[0].drop_at if seat.tickets else None
            if dead:
                self._replace(seat, job, position, None)
            elif self._timeout is not None and running > self._timeout:
                self._replace(seat, job, position, timed_out(self._timeout))
            elif drop_at is not None and now > drop_at and seat.child.ready:
                self._replace(seat, job, position, None)

    def _replace(self, seat: _Seat, job: int, position: int, error: str | None) -> None:
        """Rerun the worker's jobs elsewhere, without the client that it was running."""
        old = seat.child
        old.kill()
        ending = f"the worker process {old.reap()}"
        self._hear(seat)
        seat.false_starts += not old.ready
        if seat.false_starts >= _ATTEMPTS:
            raise RunFailed(f"Workers do not start: {ending}. Is the machine out of memory?")
        while seat.tickets:
            ticket = seat.tickets.pop()
            if ticket.drop_at is not None:
                self._mailroom.release(ticket)
                continue
            if ticket.job.id == job and ticket.job.assignments[position].excuse is None:
                ticket.job = ticket.job.excusing(position, error or ending)
            elif old.ready and not seat.tickets:
                ticket.reruns += 1
                if ticket.reruns >= _ATTEMPTS:
                    raise RunFailed(f"Workers keep dying between clients: {ending}.")
            self._queue.appendleft(ticket)
        new = self._spawn(old.init.worker)
        self._selector.unregister(old.socket)
        old.close()
        seat.child, seat.broadcast, seat.replacement = new, None, True
        self._selector.register(new.socket, selectors.EVENT_READ, seat)
