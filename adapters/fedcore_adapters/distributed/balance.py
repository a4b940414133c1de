"""Which rank runs which job. The choice changes the time that a round takes, never its result."""

from collections.abc import Iterator, Sequence

from fedcore.clients import ClientData
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Job
from fedcore.work.examples import length_of


def examples_in(job: Job, setup: WorkerConfig) -> int:
    """A client whose data would have to be loaded to be measured counts as one example."""
    known = setup.clients if type(setup.clients) is dict else {}
    total = 0
    for assignment in job.assignments:
        data = setup.test_data if assignment.client is None else known.get(assignment.client)
        parts = [data]
        if isinstance(data, ClientData):
            parts = [data.train] if job.kind == "train" else [data.val, data.test]
        total += sum(length_of(part) or 0 for part in parts) or 1
    return total


class Balance:
    """Deals the largest waiting job to the rank with the fewest examples left for each worker.

    A rank holds only one job more than it can run, so a slow rank is dealt less, and sizes that
    are unknown or misleading cost little.
    """

    def __init__(self, capacities: Sequence[int]) -> None:
        self._capacities = capacities
        self._waiting: dict[int, int] = {}
        self._held: list[dict[int, int]] = [{} for _ in capacities]

    def add(self, job: int, size: int) -> None:
        self._waiting[job] = size

    def deal(self) -> Iterator[tuple[int, int]]:
        """Each job that should start now, and its rank."""
        for job in sorted(self._waiting, key=self._waiting.__getitem__, reverse=True):
            # The leader also folds the sums, so in a tie a follower goes first.
            rank = min(reversed(range(len(self._held))), key=self._load)
            if len(self._held[rank]) > self._capacities[rank]:
                return
            self._held[rank][job] = self._waiting.pop(job)
            yield job, rank

    def finish(self, job: int, rank: int) -> None:
        del self._held[rank][job]

    def clear(self) -> None:
        for jobs in (self._waiting, *self._held):
            jobs.clear()

    def _load(self, rank: int) -> float:
        held, capacity = self._held[rank], self._capacities[rank]
        return sum(held.values()) / capacity if len(held) >= capacity else 0
