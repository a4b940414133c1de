"""The assignments of one open run, shared by the engine's thread and the app's event loop.

Every method is short and takes the one lock, so neither side ever waits long for the other.
Nothing else changes a `PendingAssignment`.
"""

import logging
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fedcore.clients import ClientId
from fedcore.executors import Wakeup
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.jobs import Finished, Job, Outcome, Progress
from fedcore_adapters.http.coordinator.liveness import Liveness, SiteStatus
from fedcore_adapters.http.coordinator.pending import PartialUpload, PendingAssignment
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.protocol import (
    Cancel,
    Instruction,
    Join,
    ProgressBatch,
    RequestRejected,
    RunEnded,
    SiteAssignment,
    Status,
)
from fedcore_adapters.http.spool import Cursor, Spool

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _SiteQueue:
    assignments: deque[PendingAssignment] = field(default_factory=deque)
    """A site is given the first of these until it is settled."""
    delivered: str | None = None
    wakeup: Wakeup | None = None

    def wake(self) -> None:
        if self.wakeup is not None:
            self.wakeup.set()
            self.wakeup = None


class AssignmentQueues:
    def __init__(
        self,
        liveness: Liveness,
        terms: ProtocolConfig,
        limits: Limits,
        longest_turn: float | None,
        wake: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(16)
        self.moved = 0.0
        """When a site last downloaded tensors, on the monotonic clock."""
        self._liveness = liveness
        self._terms = terms
        self._limits = limits
        self._longest_turn = longest_turn
        self._wake = wake
        self._lock = threading.Lock()
        self._queues = {client: _SiteQueue() for client in liveness.sites}
        self._jobs: dict[int, list[PendingAssignment]] = {}
        self._unsettled: Counter[int] = Counter()
        self._news: list[Progress | Finished] = []
        self._end: RunEnded | None = None
        self._closed = False

    # The engine's side.

    def post(self, job: Job, messages: Sequence[SiteAssignment]) -> None:
        """Queue the job's assignments, as they go to their sites."""
        with self._lock:
            self._jobs[job.id] = []
            for assignment, message in zip(job.assignments, messages, strict=True):
                assert assignment.client is not None
                self._jobs[job.id].append(
                    pending := PendingAssignment(job.id, assignment.client, message)
                )
                if assignment.excuse is not None:
                    pending.outcome = pending.fail(assignment.excuse)
                    continue
                if absence := self._liveness.absence(pending.client, attended=False):
                    pending.outcome = pending.fail(absence, absent=True)
                    continue
                queue = self._queues[pending.client]
                queue.assignments.append(pending)
                self._unsettled[job.id] += 1
                if len(queue.assignments) == 1:
                    queue.wake()
            if job.id not in self._unsettled:
                self._news.append(Finished(job.id))

    def expect(self, clients: Sequence[ClientId]) -> int:
        """Let these sites join too. Returns how many are new."""
        with self._lock:
            new = [client for client in clients if client not in self._queues]
            for client in new:
                self._liveness.sites[client] = SiteStatus(expected=time.monotonic())
                self._queues[client] = _SiteQueue()
            return len(new)

    def take(self, job: int) -> list[PendingAssignment]:
        """A finished job's assignments. They are settled, so they change no more."""
        with self._lock:
            taken = self._jobs.pop(job)
            if any(pending.outcome and pending.outcome.absent for pending in taken):
                self._liveness.reason_to_end(1)  # Or a last round would hide that all declined.
            return taken

    def reason_to_end(self, quorum: int) -> str | None:
        with self._lock:
            return self._liveness.reason_to_end(quorum)

    def retired(self) -> list[ClientId]:
        with self._lock:
            return [name for name, site in self._liveness.sites.items() if site.refusal]

    def tensors_wanted(self) -> set[str | None]:
        with self._lock:
            messages = [pending[0].message for pending in self._jobs.values() if pending]
        return {name for message in messages for name in (message.weights, message.announced)}

    def news(self) -> list[Progress | Finished]:
        with self._lock:
            news, self._news = self._news, []
            return news

    def sweep(self) -> None:
        """Fail the assignments that are no longer waited for."""
        with self._lock:
            now = time.monotonic()
            attended = self._liveness.attended(now) if self._unsettled else False
            for client, queue in self._queues.items():
                if not queue.assignments:
                    continue
                if absence := self._liveness.absence(client, attended):
                    self._give_up(queue, absence)
                elif attended and (lateness := self._lateness(queue.assignments[0], now)):
                    self._settle(queue.assignments[0], queue.assignments[0].fail(lateness))

    def withdraw(self, end: RunEnded | None = None, *, close: bool = False) -> None:
        """Drop every assignment, and tell the sites of the end if there is one."""
        with self._lock:
            self._end, self._closed = end, close
            self._jobs.clear()
            self._unsettled.clear()
            self._news.clear()
            for queue in self._queues.values():
                if queue.assignments or end or close:
                    queue.assignments.clear()
                    queue.wake()

    def present(self) -> list[ClientId]:
        with self._lock:
            return self._liveness.present(time.monotonic())

    def gathering(self) -> bool:
        with self._lock:
            return self._liveness.gathering(time.monotonic())

    def departed(self) -> dict[ClientId, str]:
        """The processes that have left, by their site."""
        with self._lock:
            sites = self._liveness.sites.items()
            return {client: site.process for client, site in sites if site.left and site.process}

    # The sites' side.

    def is_member(self, client: ClientId) -> bool:
        return client in self._queues

    def check_member(self, client: ClientId) -> None:
        if not self.is_member(client):
            raise RequestRejected(
                Status.FORBIDDEN, f"The site {client!r} is not a client of this run."
            )

    def join(self, client: ClientId, process: str, join: Join) -> None:
        self.check_member(client)
        with self._lock:
            if join.session != self.id or self._closed:
                raise join_first()
            site = self._liveness.sites[client]
            now = time.monotonic()
            if join.objection is None:
                site.process, site.left, site.objection, site.refusal = process, False, None, None
                self._liveness.hear(site, now)
                self._queues[client].wake()
            elif site.process == process or client not in self._liveness.present(now):
                site.objection, site.refusal = join.objection, join.refusal
                if absence := self._liveness.absence(client, attended=False):
                    self._give_up(self._queues[client], absence)
        if join.objection is None:
            _log.info("Site %r joined.", client)
        else:
            what = f"has {join.refusal}" if join.refusal else "cannot join"
            _log.warning("Site %r %s: %.500r", client, what, join.objection)

    def leave(self, client: ClientId, process: str) -> None:
        with self._lock:
            self._hear(client, process).left = True
            self._queues[client].wake()
        _log.info("Site %r left.", client)
        self._wake()

    def instruct(
        self, client: ClientId, process: str, working: str | None, wakeup: Wakeup | None
    ) -> Instruction | None:
        """What the site should do now. If there is nothing new, `wakeup` is set once there is."""
        with self._lock:
            site, queue = self._hear(client, process), self._queues[client]
            if self._end is not None:
                return self._end
            if queue.assignments and not site.left:
                pending = queue.assignments[0]
                if pending.message.id != working:
                    pending.started = pending.started or time.time()
                    pending.moved = time.monotonic()
                    return pending.message
            elif working not in (None, queue.delivered):
                return Cancel()
            if wakeup is not None:
                queue.wake()  # An earlier poll, whose connection was cut, need wait no longer.
                queue.wakeup = wakeup
            return None

    def pending(self, client: ClientId, process: str, message: str) -> PendingAssignment:
        with self._lock:
            self._hear(client, process)
            assignments = self._queues[client].assignments
            if (
                not assignments
                or assignments[0].message.id != message
                or assignments[0].moved is None
            ):
                raise unwanted()
            return assignments[0]

    def fetching(self, client: ClientId, process: str, name: str) -> None:
        """Note a download's progress, or refuse tensors that the site has no assignment for."""
        with self._lock:
            self._hear(client, process)
            assignments = self._queues[client].assignments
            if assignments and name in (
                assignments[0].message.weights,
                assignments[0].message.announced,
            ):
                assignments[0].moved = time.monotonic()
            elif self._end is None or name != self._end.weights:
                raise unwanted()
            self.moved = time.monotonic()

    def upload(self, pending: PendingAssignment, name: str, size: int, empty: Spool) -> Spool:
        """Where this upload's pieces go: `empty`, unless it has begun already."""
        with self._lock:
            if not self._is_open(pending):
                raise unwanted()
            if pending.upload is None or (pending.upload.name, pending.upload.size) != (name, size):
                pending.upload = PartialUpload(name, size, empty)
            pending.moved = time.monotonic()
            return pending.upload.spool

    def log(self, pending: PendingAssignment, log: ProgressBatch) -> None:
        if not self._terms.client_metrics:
            return
        with self._lock:
            if self._is_open(pending):
                first, room = max(log.first, pending.logged), self._limits.progress - log.first
                points = log.points[first - log.first : max(room, 0)]
                pending.logged = first + len(points)
                self._news += (Progress(pending.job, pending.client, *point) for point in points)
        self._wake()

    def deliver(
        self, pending: PendingAssignment, outcome: Outcome, tensors: Cursor | None = None
    ) -> None:
        """Settle an assignment with what its site sent. Only the first call counts."""
        with self._lock:
            if not self._is_open(pending):
                raise unwanted()
            self._queues[pending.client].delivered = pending.message.id
            pending.tensors = tensors
            self._settle(pending, outcome)

    def _hear(self, client: ClientId, process: str) -> SiteStatus:
        site = self._liveness.sites.get(client)
        if site is None or site.process is None or self._closed:
            raise join_first()
        if site.process != process:
            raise RequestRejected(Status.REPLACED, f"Another process has joined as {client!r}.")
        if not site.left:
            self._liveness.hear(site, time.monotonic())
        return site

    def _is_open(self, pending: PendingAssignment) -> bool:
        assignments = self._queues[pending.client].assignments
        return bool(assignments) and assignments[0] is pending

    def _lateness(self, pending: PendingAssignment, now: float) -> str | None:
        """A site times its own trainer. This is for one that keeps calling but never answers."""
        if self._longest_turn and pending.moved and now - pending.moved > self._longest_turn:
            return f"timed out: the site gave no answer in {self._longest_turn:g} seconds"
        return None

    def _give_up(self, queue: _SiteQueue, absence: str) -> None:
        while queue.assignments:
            self._settle(queue.assignments[0], queue.assignments[0].fail(absence, absent=True))

    def _settle(self, pending: PendingAssignment, outcome: Outcome) -> None:
        queue = self._queues[pending.client]
        queue.assignments.popleft()
        pending.outcome, pending.upload = outcome, None
        if queue.assignments or queue.delivered != pending.message.id:
            queue.wake()
        self._unsettled[pending.job] -= 1
        if not self._unsettled[pending.job]:
            del self._unsettled[pending.job]
            self._news.append(Finished(pending.job))
            self._wake()


def join_first() -> RequestRejected:
    return RequestRejected(
        Status.JOIN_FIRST, "The site has not joined the run that is open, if one is."
    )


def unwanted() -> RequestRejected:
    return RequestRejected(
        Status.UNWANTED, "This site has no such assignment; it may be settled or withdrawn."
    )
