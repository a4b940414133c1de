"""Rank 0's session: it deals jobs to its own workers and to the followers'."""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

from msgspec import structs
from torch import Tensor

from fedcore.errors import RunFailed, RunMismatch
from fedcore.ports.executor import ClusterInfo, FinalState, Session, WorkerConfig
from fedcore.ports.jobs import Broadcast, Finished, Job, Progress, Result
from fedcore_adapters import frames
from fedcore_adapters.distributed import protocol
from fedcore_adapters.distributed.balance import Balance, examples_in
from fedcore_adapters.distributed.link import RankLink, lost

_NOTHING = Broadcast(round=0, weights={})


class _Loader:
    """Sends one kind of bulk to a follower, unless that is the object that it was last sent."""

    def __init__(self, pack: Callable[[Any], Tensor], *, weights: bool) -> None:
        self._pack = pack
        self._weights = weights
        self._sent: dict[int, object] = {}
        self._newest: tuple[object, Tensor] | None = None

    def load(self, link: RankLink, source: object) -> None:
        if self._sent.get(link.peer) is source:
            return
        if self._newest is None or self._newest[0] is not source:
            self._newest = source, self._pack(source)
        data = self._newest[1]
        link.tell(protocol.Load(self._weights, len(data)))
        link.bulk.send(data)
        self._sent[link.peer] = source


class Leader:
    def __init__(self, local: Session, setup: WorkerConfig) -> None:
        self.capacity = local.capacity
        self.overlaps = getattr(local, "overlaps", False)
        self._local = local
        self._setup = setup
        self._links: dict[int, RankLink] = {}
        self._inbox: queue.SimpleQueue[tuple[int, protocol.FollowerMessage | Exception]] = (
            queue.SimpleQueue()
        )
        self._weights = _Loader(frames.encode, weights=True)
        self._broadcasts = _Loader(protocol.pack_broadcast, weights=False)
        self._jobs: dict[int, Job] = {}
        self._done: dict[int, tuple[int, int]] = {}
        """The rank that holds each finished job's result, and its size if that is a follower."""

    @property
    def starting(self) -> bool:
        """The followers' workers start when the leader's do."""
        return self._local.starting

    def admit(self, link: RankLink) -> None:
        self._links[link.peer] = link
        link.listen(protocol.FollowerMessage, partial(self._hear, link.peer))

    def greet(self, venue: ClusterInfo) -> None:
        """Wait for every follower's first note, and check that it built the same federation."""
        own = protocol.Hello.of(self._setup, venue, self._local.capacity)
        capacities = {0: own.capacity}
        while len(capacities) <= len(self._links):
            rank, hello = self._next_report()
            assert isinstance(hello, protocol.Hello)
            if difference := own.difference(hello):
                raise RunMismatch(
                    f"Rank {rank} built another federation than rank 0: {difference}. "
                    "Every rank must run the same script with the same settings."
                )
            capacities[rank] = hello.capacity
        in_order = [capacities[rank] for rank in sorted(capacities)]
        self._balance = Balance(in_order)
        *self._first_workers, self.capacity = accumulate(in_order, initial=0)

    def submit(self, job: Job) -> None:
        """Jobs are dealt at the next poll, when the largest of those submitted is known."""
        self._jobs[job.id] = job
        self._balance.add(job.id, examples_in(job, self._setup))

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        self._deal()
        news = list(self._local.poll(timeout))
        for item in news:
            if isinstance(item, Finished):
                self._finish(item.job, 0, 0)
        news += self._followers_news()
        self._deal()
        return news

    def take(self, job: int) -> Result:
        rank, size = self._done.pop(job)
        if rank == 0:
            return self._local.take(job)
        link, first = self._links[rank], self._first_workers[rank]
        link.tell(protocol.Fetch(job))
        result: Result = frames.decode(link.bulk.receive(size), Result)
        outcomes = (structs.replace(each, worker=first + each.worker) for each in result.outcomes)
        return structs.replace(result, outcomes=tuple(outcomes))

    def abandon(self) -> None:
        self._jobs.clear()
        self._done.clear()
        self._balance.clear()
        self._local.abandon()
        for link in self._links.values():
            link.tell(protocol.Abandon())

    def wake(self) -> None:
        self._local.wake()

    def conclude(self, final: FinalState) -> None:
        for link in self._links.values():
            with suppress(RunFailed):  # The run is whole without that rank.
                self._weights.load(link, final.weights)
                link.tell(protocol.FinishRun(final.rounds, final.reason))

    def close(self, error: BaseException | None) -> None:
        for link in self._links.values():
            if error is not None:
                with suppress(RunFailed):
                    link.tell(protocol.RankFailed(f"{type(error).__name__}: {error}"))
            link.close()

    def _deal(self) -> None:
        for number, rank in self._balance.deal():
            job = self._jobs[number]
            if rank == 0:
                self._local.submit(job)
            else:
                link = self._links[rank]
                self._weights.load(link, job.broadcast.weights)
                self._broadcasts.load(link, job.broadcast)
                link.tell(protocol.Submit(structs.replace(job, broadcast=_NOTHING)))

    def _followers_news(self) -> Iterator[Progress | Finished]:
        for _ in range(self._inbox.qsize()):
            rank, report = self._next_report()
            if isinstance(report, protocol.RankProgress) and report.progress.job in self._jobs:
                yield report.progress
            elif isinstance(report, protocol.ResultReady) and report.job in self._jobs:
                self._finish(report.job, rank, report.size)
                yield Finished(report.job)

    def _finish(self, job: int, rank: int, size: int) -> None:
        del self._jobs[job]
        self._balance.finish(job, rank)
        self._done[job] = rank, size

    def _hear(self, rank: int, report: protocol.FollowerMessage | Exception) -> None:
        self._inbox.put((rank, report))
        self._local.wake()

    def _next_report(self) -> tuple[int, protocol.FollowerMessage]:
        rank, report = self._inbox.get()
        if isinstance(report, protocol.RankFailed):
            raise lost(rank, f"failed with {report.error.rstrip('.')}")
        if isinstance(report, Exception):
            raise report
        return rank, report
