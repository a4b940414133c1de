"""Rank 0's session: it hands jobs to its own workers and to the followers'."""

import queue
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import structs
from torch import Tensor

from fedcore.clients import ClientData, ClientId
from fedcore.errors import InvalidInput, RunFailed, RunMismatch
from fedcore.executors import BroadcastCache, Encoded, PendingJob, Supervisor, WorkerSlot
from fedcore.ports.executor import ClusterInfo, FinalState, Session, WorkerConfig, overlaps
from fedcore.ports.jobs import Broadcast, Finished, Result
from fedcore.work import messages
from fedcore_adapters.distributed import protocol
from fedcore_adapters.distributed.link import RankLink, lost

_NOTHING = Broadcast(round=0, weights={})


class Leader(Supervisor):
    """A rank is a worker. Its own session deals with its clients that crash or hang."""

    def __init__(self, local: Session, setup: WorkerConfig) -> None:
        super().__init__(
            setup, [], BroadcastCache(messages.as_tensor), BroadcastCache(protocol.pack_broadcast)
        )
        self.overlaps = overlaps(local)
        self._local = local
        self._links: dict[int, RankLink] = {}
        self._ranks: dict[int, WorkerSlot] = {}
        self._inbox: queue.SimpleQueue[tuple[int, protocol.FollowerMessage | Exception]]
        self._inbox = queue.SimpleQueue()

    @property
    def starting(self) -> bool:
        """The followers' workers start when the leader's do."""
        return self._local.starting

    def add_clients(self, names: Sequence[ClientId], data: Mapping[Any, ClientData]) -> None:
        if data:
            raise InvalidInput(
                "Data cannot be sent to other ranks, since nothing is unpickled there. Build every "
                "rank's federation with the client, remove it, and add it again by name."
            )

    def admit(self, link: RankLink) -> None:
        self._links[link.peer] = link
        link.listen(protocol.FollowerMessage, partial(self._on_message, link.peer))

    def greet(self, cluster: ClusterInfo) -> None:
        """Wait for every follower's first message, and check that it built the same federation."""
        own = protocol.Hello.of(self._setup, cluster, self._local.capacity)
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
        self._ranks = {r: WorkerSlot(r, capacities[r], True, True) for r in sorted(capacities)}
        # The leader also folds the sums, so in a tie a follower goes first.
        self.workers = list(self._ranks.values())[::-1]

    def send(self, worker: WorkerSlot, pending: PendingJob) -> None:
        if worker.number == 0:
            self._local.submit(pending.job)
            return
        self._load(worker, "weights", pending.weights)
        self._load(worker, "broadcast", pending.broadcast)
        job = structs.replace(pending.job, broadcast=_NOTHING)
        self._links[worker.number].send_message(protocol.Submit(job))

    def receive(self, timeout: float) -> None:
        for item in self._local.poll(timeout):
            if isinstance(item, Finished):
                self.job_done(self._ranks[0], item.job, (0, 0))
            else:
                self.job_progress(self._ranks[0], item)
        for _ in range(self._inbox.qsize()):
            rank, report = self._next_report()
            if isinstance(report, protocol.RankProgress):
                self.job_progress(self._ranks[rank], report.progress)
            elif isinstance(report, protocol.ResultReady):
                self.job_done(self._ranks[rank], report.job, (rank, report.size))

    def result(self, pending: PendingJob) -> Result:
        rank, size = pending.report
        if rank == 0:
            return self._local.take(pending.job.id)
        link, first = self._links[rank], sum(self._ranks[r].capacity for r in range(rank))
        link.send_message(protocol.Fetch(pending.job.id))
        result = messages.decode(link.bulk.receive(size), Result)
        outcomes = (structs.replace(each, worker=first + each.worker) for each in result.outcomes)
        return structs.replace(result, outcomes=tuple(outcomes))

    def abandon(self) -> None:
        super().abandon()
        for worker in self.workers:
            worker.jobs.clear()
        self._local.abandon()
        for link in self._links.values():
            link.send_message(protocol.Abandon())

    def wake(self) -> None:
        self._local.wake()

    def conclude(self, ending: FinalState) -> None:
        for rank, link in self._links.items():
            with suppress(RunFailed):  # The run is whole without that rank.
                self._load(self._ranks[rank], "weights", self._weights.get(ending.weights))
                link.send_message(protocol.FinishRun(ending.rounds, ending.reason))

    def close(self, error: BaseException | None = None) -> None:
        for link in self._links.values():
            if error is not None:
                with suppress(RunFailed):
                    link.send_message(protocol.RankFailed(f"{type(error).__name__}: {error}"))
            link.close()
        super().close()

    def _load(self, worker: WorkerSlot, role: str, encoded: Encoded[Tensor] | None) -> None:
        if encoded is not None and worker.lacks(role, encoded):
            link = self._links[worker.number]
            link.send_message(protocol.Load(role == "weights", len(encoded.value)))
            link.bulk.send(encoded.value)

    def _on_message(self, rank: int, report: protocol.FollowerMessage | Exception) -> None:
        self._inbox.put((rank, report))
        self._local.wake()

    def _next_report(self) -> tuple[int, protocol.FollowerMessage]:
        rank, report = self._inbox.get()
        if isinstance(report, protocol.RankFailed):
            raise lost(rank, f"failed with {report.error.rstrip('.')}")
        if isinstance(report, Exception):
            raise report
        return rank, report
