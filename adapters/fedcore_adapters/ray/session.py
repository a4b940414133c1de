"""An open Ray executor, as the engine sees it."""

import os
import queue
import threading
import time
from functools import partial
from typing import Any

import numpy as np
import ray
from msgspec import structs

from fedcore.errors import RunFailed
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Finished, Job, Progress, Result
from fedcore.work import pickling
from fedcore_adapters.ray.actor import RayWorker
from fedcore_adapters.ray.desk import Desk, Ticket
from fedcore_adapters.ray.freight import Bytes, Depot, Shipment, to_array
from fedcore_adapters.ray.slot import Slot

_LONGEST_POLL = 1.0
_NOTHING = Broadcast(round=0, weights={})


def _without_weights(broadcast: Broadcast) -> Bytes:
    """A pickle, since the config may hold the user's own code."""
    return np.frombuffer(pickling.dumps("config", structs.replace(broadcast, weights={})), np.uint8)


class RaySession:
    overlaps = True

    def __init__(
        self, setup: WorkerConfig, workers: int, demand: dict[str, Any], patience: float
    ) -> None:
        self.capacity = workers
        self._demand = demand
        self._patience = patience
        self._staffed = time.monotonic()
        self._desk = Desk()
        self._weights = Depot(to_array)
        self._broadcasts = Depot(_without_weights)
        self._tickets: dict[int, Ticket] = {}
        self._results: dict[int, Result] = {}

        shipment = ray.put(Shipment.of(setup))
        # The order of a set of strings is then the same in every worker.
        environment = {"env_vars": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}}
        workforce: Any = ray.remote(runtime_env=environment, **demand)(RayWorker)

        def launch(number: int) -> tuple[Any, Any]:
            actor = workforce.remote()
            return actor, actor.start.remote(shipment, number)

        timeout = setup.client_timeout
        self._slots = [Slot(self._desk, partial(launch, n), timeout) for n in range(workers)]
        self._threads = [
            threading.Thread(target=slot.run, name="fedcore-ray-slot", daemon=True)
            for slot in self._slots
        ]
        for thread in self._threads:
            thread.start()

    @property
    def starting(self) -> bool:
        return not any(slot.ready for slot in self._slots)

    def submit(self, job: Job) -> None:
        ticket = self._tickets[job.id] = Ticket(
            structs.replace(job, broadcast=_NOTHING),
            self._weights.parcel(job.broadcast.weights),
            self._broadcasts.parcel(job.broadcast),
        )
        self._desk.post(ticket)

    def poll(self, timeout: float | None) -> list[Progress | Finished]:
        self._check_staff()
        inbox = self._desk.news
        try:
            batch = [inbox.get(timeout=min(_LONGEST_POLL, 1e9 if timeout is None else timeout))]
        except queue.Empty:
            return []
        news: list[Progress | Finished] = []
        for item in batch + [inbox.get() for _ in range(inbox.qsize())]:
            if isinstance(item, RunFailed):
                raise item
            if isinstance(item, Exception):
                raise RunFailed(f"The connection to Ray failed: {item!r}") from item
            if item is not None and not item[0].abandoned:
                job, what = item[0].job.id, item[1]
                if isinstance(what, Result):
                    del self._tickets[job]
                    self._results[job] = what
                news.append(what if isinstance(what, Progress) else Finished(job))
        return news

    def take(self, job: int) -> Result:
        return self._results.pop(job)

    def abandon(self) -> None:
        for ticket in self._tickets.values():
            ticket.abandoned = True
        self._tickets.clear()
        self._results.clear()

    def wake(self) -> None:
        self._desk.news.put(None)

    def close(self) -> None:
        self._desk.close()
        for thread in self._threads:
            thread.join()

    def _check_staff(self) -> None:
        if not self.starting:
            self._staffed = time.monotonic()
        elif time.monotonic() - self._staffed > self._patience:
            raise RunFailed(
                f"Ray had no worker for {self._patience:g} seconds. Each needs {self._demand}, and "
                f"the cluster has {ray.available_resources()} free. Ask for less, add a node, or "
                "raise RayExecutor's patience."
            )
