"""The worker's side: an actor that holds a model, and sums each block of clients where it ran."""

import pickle
import queue
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import ray
from msgspec import Struct, structs
from numpy.typing import NDArray

from fedcore.clients import ClientId
from fedcore.executors import Payload
from fedcore.metrics import Split
from fedcore.ports.jobs import Broadcast, Job, Progress
from fedcore.weights import Weights
from fedcore.work import LogEntry, Observer, messages

Bytes = NDArray[np.uint8]


class Began(Struct, frozen=True):
    position: int


class Calling(Struct, frozen=True):
    under_way: bool


News = Began | Calling | Progress | LogEntry | Bytes
"""The last item of a job is its encoded result."""


class RayWorker(Observer):
    """A job runs on a thread, so that the actor is free to answer calls for news of it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._queue: queue.Queue[News | Future[Bytes]] = queue.Queue()
        self._unconfirmed = 0
        self._broadcast = Broadcast(round=0, weights={})
        self._weights: Weights = {}
        self._job = 0
        self._traced = False

    def start(
        self, payload: Payload, data: Bytes, path: list[str], device: str, number: int
    ) -> str:
        """Build the model, and return the node's id."""
        sys.path += [folder for folder in path if folder not in sys.path]
        self._runner = payload.runner(data.data, device, self, number)
        return str(ray.get_runtime_context().get_node_id())

    def perform(
        self, job: Job, traced: bool, weights: Bytes | None, broadcast: Bytes | None
    ) -> list[News]:
        """Start a job, and return its first news. None stands for what was last sent.

        A `traced` job starts no client before the driver knows, since a dead actor tells nothing.
        """
        self._job, self._traced = job.id, traced
        if broadcast is not None:
            self._broadcast = pickle.loads(broadcast.data)
        if weights is not None:
            self._weights = {}  # Free the old ones first.
            self._weights = messages.decode(weights.data, Weights)
        job = structs.replace(
            job, broadcast=structs.replace(self._broadcast, weights=self._weights)
        )
        self._thread.submit(self._run, job).add_done_callback(self._queue.put)
        return self.news()

    def news(self) -> list[News]:
        """Wait for news. The call also confirms that the last ones arrived."""
        for _ in range(self._unconfirmed):
            self._queue.task_done()
        batch = [self._queue.get()]
        batch += [self._queue.get() for _ in range(self._queue.qsize())]
        self._unconfirmed = len(batch)
        return [each.result() if isinstance(each, Future) else each for each in batch]

    def began(self, position: int) -> None:
        if self._traced:
            self._queue.put(Began(position))
            self._queue.join()

    def calling(self, under_way: bool) -> None:
        if self._traced:
            self._queue.put(Calling(under_way))
            if under_way:  # A client that hangs may never let this process's other threads run.
                self._queue.join()

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        self._queue.put(Progress(self._job, client, split, name, value))

    def log_entry(self, entry: LogEntry) -> None:
        self._queue.put(entry)

    def _run(self, job: Job) -> Bytes:
        return np.frombuffer(messages.encode(self._runner.perform(job)), np.uint8)
