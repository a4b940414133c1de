"""The worker's side: an actor that holds a model, and sums each block of clients where it ran."""

import importlib
import os
import pickle
import queue
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
import torch
from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.executors import payload
from fedcore.executors.shared_memory import nameless_file
from fedcore.metrics import Split
from fedcore.ports.jobs import Job, Progress
from fedcore.weights import Weights
from fedcore.work.client import Observer
from fedcore.work.runner import Runner
from fedcore_adapters.ray.freight import Bytes, Shipment, from_array, to_array


class Began(Struct, frozen=True):
    position: int


class Calling(Struct, frozen=True):
    under_way: bool


Notice = Began | Calling | Progress | Bytes
"""The last notice of a job is its encoded result."""


class RayWorker(Observer):
    """A job runs on a thread, so that the actor is free to answer calls for news of it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._notices: queue.Queue[Notice | Future[Bytes]] = queue.Queue()
        self._unconfirmed = 0
        self._held: dict[str, tuple[int, Any]] = {}
        self._job = 0
        self._traced = False

    def start(self, shipment: Shipment, number: int) -> str:
        """Build the model, and return the node's id."""
        sys.path += [folder for folder in shipment.import_path if folder not in sys.path]
        shipment.settings.apply()
        # The store's memory is read-only, and a trainer may write to its data.
        with os.fdopen(held := nameless_file(), "wb", closefd=False) as file:
            file.write(shipment.cargo.data)
        unpack = partial(payload.unpack, held, device=torch.device(shipment.device))
        setup = unpack(shipment.setup)
        if setup.client_timeout is not None:
            importlib.import_module("torch._dynamo")  # Or the first optimizer would, on the clock.
        self._runner = Runner(setup, self, partial(unpack, shipment.model), number)
        return str(ray.get_runtime_context().get_node_id())

    def perform(
        self, job: Job, traced: bool, keys: tuple[int, int], weights: Bytes, broadcast: Bytes
    ) -> list[Notice]:
        """Start a job whose broadcast was left out, and return its first news.

        A `traced` job starts no client before the driver knows, since a dead actor tells nothing.
        """
        self._job, self._traced = job.id, traced
        shared = structs.replace(
            self._opened("broadcast", keys[1], lambda: pickle.loads(broadcast.data)),
            weights=self._opened("weights", keys[0], lambda: from_array(weights, Weights)),
        )
        job = structs.replace(job, broadcast=shared)
        self._thread.submit(self._run, job).add_done_callback(self._notices.put)
        return self.news()

    def news(self) -> list[Notice]:
        """Wait for notices. The call also confirms that the last ones arrived."""
        for _ in range(self._unconfirmed):
            self._notices.task_done()
        batch = [self._notices.get()]
        batch += [self._notices.get() for _ in range(self._notices.qsize())]
        self._unconfirmed = len(batch)
        return [each.result() if isinstance(each, Future) else each for each in batch]

    def began(self, position: int) -> None:
        if self._traced:
            self._notices.put(Began(position))
            self._notices.join()

    def calling(self, under_way: bool) -> None:
        if self._traced:
            self._notices.put(Calling(under_way))
            if under_way:  # A client that hangs may never let this process's other threads run.
                self._notices.join()

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        self._notices.put(Progress(self._job, client, split, name, value))

    def _run(self, job: Job) -> Bytes:
        return to_array(self._runner.perform(job))

    def _opened(self, kind: str, key: int, decode: Callable[[], Any]) -> Any:
        if kind not in self._held or self._held[kind][0] != key:
            self._held.pop(kind, None)  # Free the old one first.
            self._held[kind] = key, decode()
        return self._held[kind][1]
