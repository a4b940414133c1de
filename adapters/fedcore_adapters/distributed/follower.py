"""Every rank but 0: it runs the leader's jobs on its own workers, and writes nothing."""

import queue
from contextlib import suppress

from msgspec import structs
from torch import Tensor

from fedcore.errors import RunFailed
from fedcore.ports.executor import Ending, Session
from fedcore.ports.jobs import Broadcast, Finished, Job
from fedcore.weights import Weights
from fedcore_adapters import frames
from fedcore_adapters.distributed import notes
from fedcore_adapters.distributed.link import Link


class Follower:
    def __init__(self, local: Session, link: Link) -> None:
        self._local = local
        self._link = link
        self._orders: queue.SimpleQueue[Job | notes.Abandon | Ending | Exception]
        self._orders = queue.SimpleQueue()
        self._broadcast = Broadcast(round=0, weights={})
        self._results: dict[int, Tensor] = {}

    def serve(self, hello: notes.Hello) -> Ending:
        self._link.listen(notes.Order, self._hear)
        try:
            self._link.tell(hello)
            while (ending := self._obey()) is None:
                self._report()
            return ending
        except Exception as error:
            with suppress(RunFailed):
                self._link.tell(notes.Failed(f"{type(error).__name__}: {error}"))
            raise
        finally:
            self._link.close()

    def _obey(self) -> Ending | None:
        for _ in range(self._orders.qsize()):
            order = self._orders.get()
            if isinstance(order, Ending):
                return order
            if isinstance(order, Exception):
                raise order
            if isinstance(order, Job):
                self._local.submit(order)
            else:
                self._local.abandon()
                self._results.clear()
        return None

    def _report(self) -> None:
        for item in self._local.poll(None):
            if isinstance(item, Finished):
                data = self._results[item.job] = frames.encode(self._local.take(item.job))
                report: notes.Report = notes.Done(item.job, len(data))
            else:
                report = notes.Logged(item)
            with suppress(RunFailed):  # If the leader has gone, its last order says why.
                self._link.tell(report)

    def _hear(self, order: notes.Order | Exception) -> None:
        """On the link's thread, so that the leader never waits for this rank's workers."""
        match order:
            case notes.Fetch(job):
                self._link.bulk.send(self._results.pop(job))
            case notes.Load(weights=True, size=size):
                weights = frames.decode(self._link.bulk.receive(size), Weights)
                self._broadcast = structs.replace(self._broadcast, weights=weights)
            case notes.Load(size=size):
                rest = notes.unpack_broadcast(self._link.bulk.receive(size))
                self._broadcast = structs.replace(rest, weights=self._broadcast.weights)
            case notes.Submit(job):
                self._pass_on(structs.replace(job, broadcast=self._broadcast))
            case notes.End(rounds, reason):
                # Views of one frame would look like tied weights to whoever saves them.
                final = {name: each.clone() for name, each in self._broadcast.weights.items()}
                self._pass_on(Ending(final, rounds, reason))
            case notes.Failed(error):
                self._pass_on(RunFailed(f"Rank 0 ended the run with {error}"))
            case _:
                self._pass_on(order)

    def _pass_on(self, order: Job | notes.Abandon | Ending | Exception) -> None:
        self._orders.put(order)
        self._local.wake()
