"""Which job comes next and when to give up, as state machines with no I/O, clock or tensors."""

import math
from collections import deque
from collections.abc import Sequence

from fedcore.clients import ClientId

_SUSPECTS = 5


class ResultCollector:
    """Which of a round's jobs to start, which result to take next, and when to stop waiting.

    Results are taken in the jobs' order, unless `racing`: then in their order of arrival, until
    `goal` updates are accepted or the round expires. At most `window` jobs are started and not
    yet taken, which bounds the memory that waiting results hold.
    """

    def __init__(
        self, jobs: int, window: int, *, racing: bool = False, goal: int | None = None
    ) -> None:
        self._jobs = jobs
        self._window = window
        self._racing = racing
        self._goal = math.inf if goal is None else goal
        self._started = 0
        self._running: set[int] = set()
        self._arrived: deque[int] = deque()
        self._taken: set[int] = set()
        self._accepted = 0
        self._expired = False

    @property
    def closed(self) -> bool:
        return (
            len(self._taken) == self._jobs
            or self._accepted >= self._goal
            or (self._expired and not self._arrived)
        )

    @property
    def left_out(self) -> list[int]:
        return [job for job in range(self._jobs) if job not in self._taken]

    def start(self) -> range:
        """The jobs to submit now."""
        first = self._started
        if not self.closed and not self._expired:
            self._started = min(self._jobs, len(self._taken) + self._window)
        self._running.update(range(first, self._started))
        return range(first, self._started)

    def arrive(self, job: int) -> None:
        """A job finished. News of one that is unknown, already in, or late changes nothing."""
        if job in self._running and not self._expired:
            self._running.remove(job)
            self._arrived.append(job)

    def take(self) -> int | None:
        """The job whose result is to be summed next, if it is in."""
        if self.closed or not self._arrived:
            return None
        job = self._arrived[0] if self._racing else len(self._taken)
        if job not in self._arrived:
            return None
        self._arrived.remove(job)
        self._taken.add(job)
        return job

    def accept(self, updates: int) -> None:
        self._accepted += updates

    def expire(self) -> None:
        """The deadline of a racing round has passed. What came before it still counts."""
        assert self._racing
        self._expired = True


class FailureDetector:
    """Tells a broken trainer, which should end the run, from a few bad clients, which should not.

    A small cohort may hold only bad clients by chance. So once the trainer has been seen to work,
    it takes several different clients failing, with no success in between, to blame it.
    """

    def __init__(self, population: int, *, proven: bool) -> None:
        self.population = population
        self._proven = proven
        self._failing: set[ClientId] = set()

    def is_broken(self, asked: int, failed: Sequence[ClientId], *, last_round: bool) -> bool:
        if len(failed) < asked:
            self._proven = True
            self._failing.clear()
        if not failed or len(failed) < asked:
            return False
        self._failing.update(failed)
        enough = _SUSPECTS if self._proven else 1 if last_round else 2
        return len(self._failing) >= min(enough, self.population)
