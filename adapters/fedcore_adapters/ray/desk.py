"""Where the engine's thread and the actors' threads meet."""

import queue
import threading
from collections import deque
from dataclasses import dataclass

from fedcore.ports.jobs import Job, Progress, Result
from fedcore_adapters.ray.freight import Parcel


@dataclass(eq=False)
class Ticket:
    job: Job
    """Without its broadcast, which is in the parcels."""
    weights: Parcel
    broadcast: Parcel
    losses: int = 0
    """How many workers died while they ran it."""
    abandoned: bool = False


class Desk:
    def __init__(self) -> None:
        self.closed = threading.Event()
        self.news: queue.SimpleQueue[tuple[Ticket, Progress | Result] | Exception | None]
        self.news = queue.SimpleQueue()
        self._waiting: deque[Ticket] = deque()
        self._changed = threading.Condition()

    def post(self, ticket: Ticket, *, first: bool = False) -> None:
        with self._changed:
            (self._waiting.appendleft if first else self._waiting.append)(ticket)
            self._changed.notify()

    def claim(self) -> Ticket | None:
        """Wait for the next job, or for None once the session has closed."""
        with self._changed:
            while not self.closed.is_set():
                if not self._waiting:
                    self._changed.wait()
                elif not (ticket := self._waiting.popleft()).abandoned:
                    return ticket
        return None

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()
