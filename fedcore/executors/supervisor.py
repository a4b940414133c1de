"""Which worker runs which job, and what becomes of the job when its worker dies or hangs.

`Processes`, Ray and torch.distributed all use this, and differ only in how a job travels. There is
no I/O here, and none of these choices changes a sum. Real sites cannot stand in for each other, so
their coordinator has nothing to balance or rerun and shares only the broadcast cache; each site's
own `Processes` supervises its trainer.
"""

import math
import time
from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedcore.clients import ClientData, ClientId
from fedcore.errors import RunFailed
from fedcore.executors.broadcasts import BroadcastCache, Encoded
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import IN_GROUP, Finished, Job, Kind, Progress, Result
from fedcore.work import pickling
from fedcore.work.examples import length_of
from fedcore.work.failures import timed_out

TICK = 0.05
"""The most seconds between two looks for workers that hang."""
_GRACE = 1.0
"""Seconds that an abandoned job may run on, since a new worker may take longer to start."""
_QUEUED = 0.01
"""Seconds of work that may wait at a worker, if its jobs are shorter than that."""
_ATTEMPTS = 5
"""Deaths in a row with no client to blame: of one slot's workers as they start, or on one job."""


@dataclass(slots=True, eq=False)
class PendingJob:
    """A job, from when it is submitted until its result is taken or dropped."""

    job: Job
    rows: int
    """How much work it is, for balancing."""
    weights: Encoded[Any] | None
    """The broadcast's weights, or None if it has none."""
    broadcast: Encoded[Any]
    """All the rest of the broadcast."""
    seconds: float = math.inf
    """How long it should take, going by the last of its kind."""
    deaths: int = 0
    """How many workers have died on it."""
    drop_at: float | None = None
    """It was abandoned, and its worker is ended at this time if it is still busy with it."""
    report: Any = None
    """What `Supervisor.job_done` was given."""


@dataclass(slots=True, eq=False)
class WorkerSlot:
    """A supervisor's record of one worker, and then of each that replaces it."""

    number: int
    capacity: int = 1
    """How many jobs it runs at once."""
    accepts_jobs: bool = False
    """Whether jobs may be sent to it, which may be before it is `ready`."""
    ready: bool = False
    jobs: dict[int, PendingJob] = field(default_factory=dict)
    has: dict[str, int] = field(default_factory=dict)
    """For each role of `lacks`, the key of what it was last sent."""
    failed_starts: int = 0
    stopped: bool = False
    overdue: tuple[int, int] | None = None
    """The job and the position in it that it was stopped for."""

    def lacks(self, role: str, encoded: Encoded[Any]) -> bool:
        """Whether the worker is still to be sent this. From now on it counts as having it."""
        known, self.has[role] = self.has.get(role), encoded.key
        return known != encoded.key


class Supervisor(ABC):
    """A base class for a [`Session`][fedcore.ports.executor.Session] over a pool of workers.

    It balances the jobs, encodes each broadcast once, enforces `client_timeout`, replaces a lost
    worker and decides which client, if any, is to blame. Any worker must be able to run any job.

    A subclass says only how a job travels. It implements `send`, `receive`, `result` and `wake`,
    and if it can replace workers, `start_worker`, `stop_worker` and `status`. It reports back
    through `worker_ready`, `job_progress`, `job_done` and `worker_lost`.
    """

    overlaps = True
    deaths_to_blame = 1
    """A client in whose turn a worker dies fails once this many workers have died on its job."""
    queues_ahead = True
    """A busy worker may be sent its next job."""

    def __init__(
        self,
        setup: WorkerConfig,
        workers: Sequence[WorkerSlot],
        weights: BroadcastCache[Any],
        broadcasts: BroadcastCache[Any],
    ) -> None:
        """The caches encode a broadcast's weights, and all the rest of it."""
        self.workers = workers
        self.taken: PendingJob | None = None
        self._setup = setup
        self._weights, self._broadcasts = weights, broadcasts
        self._lengths: dict[ClientId | None, int] = {}
        self._seconds_a_row: dict[Kind, float] = {}
        self._waiting: list[PendingJob] = []
        self._finished: dict[int, PendingJob] = {}
        self._news: list[Progress | Finished] = []

    # What a subclass provides.

    @abstractmethod
    def send(self, worker: WorkerSlot, pending: PendingJob) -> None:
        """Hand the job over, without waiting for it."""

    @abstractmethod
    def receive(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for messages from workers, and report each."""

    @abstractmethod
    def result(self, pending: PendingJob) -> Result:
        """Build a finished job's result from its `report`."""

    @abstractmethod
    def wake(self) -> None:
        """Make the current or next `receive` return. Any thread may call it."""

    def start_worker(self, worker: WorkerSlot) -> None:
        """Start a worker in place of a lost one, and call `worker_ready` once it is up."""
        raise NotImplementedError

    def stop_worker(self, worker: WorkerSlot) -> None:
        """End a worker, and call `worker_lost` now or later."""
        raise NotImplementedError

    def status(self, worker: WorkerSlot) -> tuple[int, int, float]:
        """Give a worker's job, its position in that, and the seconds that its call has run."""
        return -1, -1, 0.0

    def release(self, pending: PendingJob) -> None:  # noqa: B027 - most hold nothing
        """Free what is held for a job, about which nothing more will be asked."""

    # What a subclass reports.

    def worker_ready(self, worker: WorkerSlot) -> None:
        """Report that a worker has started."""
        worker.ready, worker.accepts_jobs, worker.failed_starts = True, True, 0

    def job_progress(self, worker: WorkerSlot, progress: Progress) -> None:
        """Report a client's call of `Context.log`."""
        if (pending := worker.jobs.get(progress.job)) and pending.drop_at is None:
            self._news.append(progress)

    def job_done(self, worker: WorkerSlot, job: int, report: Any, seconds: float = 0.0) -> None:
        """Report that a job has ended, with whatever `result` will need.

        If you give the `seconds` that it took, workers are sent short jobs several at a time.
        """
        if (pending := worker.jobs.pop(job, None)) is not None and pending.drop_at is None:
            if seconds:
                self._seconds_a_row[pending.job.kind] = seconds / pending.rows
            pending.report, self._finished[job] = report, pending
            self._news.append(Finished(job))
        elif pending is not None:
            self.release(pending)

    def worker_lost(self, worker: WorkerSlot, cause: str, *, blameless: bool = False) -> None:
        """Report a worker's end, so that it is replaced and its jobs run again.

        If `blameless`, no client can have been the cause.
        """
        worker.failed_starts += not worker.ready
        if worker.failed_starts >= _ATTEMPTS:
            raise RunFailed(f"Workers do not start: {cause}. Is the machine out of memory?")
        if worker.ready and worker.jobs and (worker.overdue or not worker.stopped):
            job, position = worker.overdue or self.status(worker)[:2]
            pending = next(iter(worker.jobs.values()))
            suspect = position if job == pending.job.id and not blameless else None
            self._blame(pending, suspect, cause, overdue=worker.overdue is not None)
            if _all_excused(pending.job):  # It need not wait for a new worker.
                self.job_done(worker, pending.job.id, None)
        for pending in reversed(worker.jobs.values()):
            if pending.drop_at is None:
                self._waiting.insert(0, pending)
            else:
                self.release(pending)
        worker.jobs, worker.has, worker.overdue = {}, {}, None
        worker.ready = worker.accepts_jobs = worker.stopped = False
        self.start_worker(worker)

    # The `Session`.

    @property
    def capacity(self) -> int:
        """How many jobs can run at once."""
        return sum(worker.capacity for worker in self.workers)

    @property
    def starting(self) -> bool:
        """Whether any worker is not ready yet."""
        return not all(worker.ready for worker in self.workers)

    def submit(self, job: Job) -> None:
        """Queue a job.

        Tests go first, since a round's commit waits for them. Then the largest job goes first, so
        that workers end together.
        """
        weights = self._weights.get(job.broadcast.weights) if job.broadcast.weights else None
        pending = PendingJob(job, self._rows(job), weights, self._broadcasts.get(job.broadcast))
        insort(self._waiting, pending, key=lambda each: (each.job.kind == "train", -each.rows))

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        """Send waiting jobs, stop workers that are late, and return the news."""
        self._release_taken()
        self._dispatch()
        self.receive(TICK if timeout is None else min(timeout, TICK))
        for worker in self.workers:
            if worker.jobs and worker.ready and not worker.stopped:
                self._stop_if_late(worker)
        self._dispatch()
        news, self._news = self._news, []
        return news

    def take(self, job: int) -> Result:
        """Give a finished job's result, once."""
        self._release_taken()
        self.taken = self._finished.pop(job)
        if _all_excused(self.taken.job):
            return Result(outcomes=tuple(each.excused() for each in self.taken.job.assignments))
        return self.result(self.taken)

    def abandon(self) -> None:
        """Drop every job not yet taken. A worker that is still on one a second later is ended."""
        for pending in (*self._waiting, *self._finished.values()):
            self.release(pending)
        self._waiting, self._finished = [], {}
        for worker in self.workers:
            for pending in worker.jobs.values():
                pending.drop_at = pending.drop_at or time.monotonic() + _GRACE

    def add_clients(self, names: Sequence[ClientId], data: Mapping[Any, ClientData]) -> None:
        """Refuse new clients whose data cannot be sent to a worker."""
        pickling.dumps("The data", data)

    def close(self) -> None:
        """Let go of every job and broadcast. A subclass ends its workers first."""
        for worker in self.workers:
            worker.jobs.clear()
        self.taken, self._waiting, self._finished = None, [], {}
        self._weights.clear()
        self._broadcasts.clear()

    def _rows(self, job: Job) -> int:
        """A client whose data would have to be loaded to be measured counts as one row."""
        clients = self._setup.clients
        if job.kind != "train" or type(clients) is not dict:
            return len(job.assignments)
        for each in job.assignments:
            if each.client not in self._lengths:
                data = job.broadcast.clients.get(each.client) or clients.get(each.client)
                self._lengths[each.client] = (data and length_of(data.train)) or 1
        return sum(self._lengths[each.client] for each in job.assignments)

    def _dispatch(self) -> None:
        usable = [worker for worker in self.workers if worker.accepts_jobs]
        while self._waiting and usable:
            worker, pending = min(usable, key=_load), self._waiting[0]
            pending.seconds = pending.rows * self._seconds_a_row.get(pending.job.kind, math.inf)
            # A job that waits at its worker saves a round trip, but may get stuck behind a slow
            # client. So that is only for large cohorts, and not for a round's last jobs.
            large = len(self._waiting) > len(usable) and len(pending.job.assignments) > 1
            ahead = large and self.queues_ahead
            if len(worker.jobs) >= worker.capacity + ahead and not (
                ahead and sum(each.seconds for each in (*worker.jobs.values(), pending)) < _QUEUED
            ):
                return
            worker.jobs[pending.job.id] = self._waiting.pop(0)
            self.send(worker, pending)

    def _stop_if_late(self, worker: WorkerSlot) -> None:
        pending = next(iter(worker.jobs.values()))
        timeout, _ = self._setup.timeout_for(pending.job.assignments[0].client)
        if (
            timeout is not None
            and (status := self.status(worker))[2] > timeout
            and status[0] == pending.job.id
        ):
            worker.overdue = status[:2]
        elif pending.drop_at is None or time.monotonic() < pending.drop_at:
            return
        worker.stopped, worker.accepts_jobs = True, False
        self.stop_worker(worker)

    def _blame(self, pending: PendingJob, position: int | None, cause: str, overdue: bool) -> None:
        enough = overdue or pending.deaths + 1 >= self.deaths_to_blame
        if position == IN_GROUP:  # Once may be chance. The same groups then give the same bytes.
            pending.job = pending.job.training(alone=pending.deaths > 0)
        elif enough and position is not None and pending.job.assignments[position].excuse is None:
            timeout, setting = self._setup.timeout_for(pending.job.assignments[position].client)
            problem = timed_out(timeout or 0, setting) if overdue else cause
            pending.job = pending.job.excusing(position, problem)
            pending.deaths = min(pending.deaths, max(self.deaths_to_blame - 1, 1))
            return
        pending.deaths += 1
        if pending.deaths >= _ATTEMPTS:
            raise RunFailed(
                f"Workers keep dying through no client's fault: {cause}. Check their memory."
            )

    def _release_taken(self) -> None:
        if self.taken is not None:
            self.release(self.taken)
            self.taken = None


def _all_excused(job: Job) -> bool:
    return all(each.excuse is not None for each in job.assignments)


def _load(worker: WorkerSlot) -> tuple[float, float]:
    rows = sum([pending.rows for pending in worker.jobs.values()])
    return len(worker.jobs) / worker.capacity, rows / worker.capacity
