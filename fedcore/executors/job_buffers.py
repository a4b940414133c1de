"""Turning jobs into orders for workers, and their reports back into results, via shared memory."""

from collections import Counter
from dataclasses import dataclass

from msgspec import structs

from fedcore.executors.protocol import JobDone, RunJob
from fedcore.executors.shared_memory import Region, SharedTensorPool
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.jobs import Broadcast, Job, Result
from fedcore.weights import Weights
from fedcore.work import pickling


@dataclass(slots=True)
class Ticket:
    """A job, from when it is submitted until its result is taken or dropped."""

    job: Job
    rows: float
    """How much work it seems to be. The largest goes first, so that workers end together."""
    weights: Region | None = None
    total: Region | None = None
    report: JobDone | None = None
    reruns: int = 0
    """How often its worker died with none of its clients to blame."""
    drop_at: float | None = None
    """It was abandoned, and its worker is ended at this time if it is still busy with it."""


class Mailroom:
    def __init__(self, file: int, terms: ProtocolConfig) -> None:
        self._tensors = SharedTensorPool(file, terms.layout)
        self._summing = not (terms.collect or terms.raw_updates)
        self._posted: dict[Region, Weights] = {}
        self._readers: Counter[Region] = Counter()
        self._pickled: tuple[Broadcast | None, bytes] = None, b""

    def order(self, ticket: Ticket, known: bytes | None) -> RunJob:
        """`known` is the last `RunJob.broadcast` that the worker was sent."""
        job = ticket.job
        news = self._pickle(job.broadcast)
        if ticket.weights is None and job.broadcast.weights:
            ticket.weights = self._post(job.broadcast.weights)
        if ticket.total is None and job.kind == "train" and self._summing:
            ticket.total = self._tensors.acquire()
        fresh = None if news is known else news
        return RunJob(job.id, job.kind, job.assignments, fresh, ticket.weights, ticket.total)

    def result(self, ticket: Ticket) -> Result:
        """Its summed delta is valid until the ticket is released and its region used again."""
        assert ticket.report is not None
        result = ticket.report.result
        if ticket.report.summed and ticket.total and result.total:
            total = structs.replace(result.total, delta=self._tensors.deltas(ticket.total))
            return structs.replace(result, total=total)
        return result

    def hand_over(self, ticket: Ticket) -> Weights | None:
        """The result's summed delta, valid for as long as the caller holds it."""
        if ticket.report is None or not ticket.report.summed or ticket.total is None:
            return None
        if (delta := self._tensors.lend(ticket.total)) is not None:
            ticket.total = None
        return delta

    def release(self, ticket: Ticket) -> None:
        if ticket.weights is not None:
            self._readers[ticket.weights] -= 1
        if ticket.total is not None:
            self._tensors.release(ticket.total)

    def clear(self) -> None:
        self._posted.clear()
        self._pickled = None, b""
        self._tensors.clear()

    def _post(self, weights: Weights) -> Region:
        region = next((each for each, held in self._posted.items() if held is weights), None)
        if region is None:
            for unread in [each for each in self._posted if not self._readers[each]]:
                self._tensors.release(unread)
                del self._posted[unread]
            region = self._tensors.lent_to(weights)
            if region is None or region in self._posted:
                region = self._tensors.acquire()
            self._posted[region] = weights
            for name, place in self._tensors.weights(region).items():
                if place.data_ptr() != weights[name].data_ptr():
                    place.copy_(weights[name])
        self._readers[region] += 1
        return region

    def _pickle(self, broadcast: Broadcast) -> bytes:
        if self._pickled[0] is not broadcast:
            self._pickled = (
                broadcast,
                pickling.dumps("config", structs.replace(broadcast, weights={})),
            )
        return self._pickled[1]
