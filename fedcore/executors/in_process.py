"""Running clients in the host's own process."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fedcore.clients import ClientId
from fedcore.metrics import Split
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.ports.jobs import Finished, Job, Progress, Result
from fedcore.work.client import Observer
from fedcore.work.locks import GLOBAL_GENERATORS
from fedcore.work.runner import Runner, require_data
from fedcore.work.seeding import borrowed_globals


class InProcess:
    """Runs one client at a time on a thread of this process, for debuggers and a single GPU.

    It takes a process-wide lock, and puts the global generators and torch's thread count back after
    each block of clients. A thread of the host that draws from those generators meanwhile changes
    the result.

    It cannot end a call. So stopping waits for the client under way, and `client_timeout` fails a
    slow call only once it returns.
    """

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator["_InProcessSession"]:
        """Start the thread of one run. The engine calls this."""
        require_data(setup, "InProcess")
        session = _InProcessSession(setup)
        try:
            yield session
        finally:
            session.close()


class _Dropped(BaseException):
    """Ends an abandoned job between two of its clients."""


class _InProcessSession(Observer):
    capacity = 1
    starting = False

    def __init__(self, setup: WorkerConfig) -> None:
        self._setup = setup
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Progress | Finished | BaseException | None] = (
            queue.SimpleQueue()
        )
        self._results: dict[int, Result | None] = {}
        self._current = -1
        self._thread = threading.Thread(target=self._work, name="fedcore-client", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._results[job.id] = None
        self._jobs.put(job)

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        try:
            items = [self._news.get(timeout=timeout)]
        except queue.Empty:
            return []
        items += [self._news.get() for _ in range(self._news.qsize())]
        news = []
        for item in items:
            if isinstance(item, BaseException):
                raise item
            if item is not None and item.job in self._results:
                news.append(item)
        return news

    def take(self, job: int) -> Result:
        result = self._results.pop(job)
        assert result is not None
        return result

    def abandon(self) -> None:
        self._results = {}

    def wake(self) -> None:
        self._news.put(None)

    def close(self) -> None:
        self.abandon()
        self._jobs.put(None)
        self._thread.join()

    def began(self, position: int) -> None:
        if self._current not in self._results:
            raise _Dropped

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        self._news.put(Progress(self._current, client, split, name, value))

    def _work(self) -> None:
        setup, device, runner = self._setup, torch.device(self._setup.device), None
        try:
            while (job := self._jobs.get()) is not None:
                results, self._current = self._results, job.id
                try:
                    with GLOBAL_GENERATORS, borrowed_globals(setup.threads, device):
                        runner = runner or Runner(setup, self)
                        result = runner.perform(job)
                except _Dropped:
                    continue
                if job.id in results:
                    results[job.id] = result
                    self._news.put(Finished(job.id))
        except BaseException as error:
            self._news.put(error)
