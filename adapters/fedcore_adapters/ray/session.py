"""An open Ray executor: jobs travel as calls of actors, and broadcasts through the object store."""

import os
import queue
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import ray
from msgspec import structs
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedcore.errors import InvalidInput, RunFailed
from fedcore.executors import BroadcastCache, Payload, PendingJob, Supervisor, WorkerSlot
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Progress, Result
from fedcore.work import LogEntry, messages, pickling
from fedcore_adapters.ray.actor import Began, Calling, News, RayWorker

_NOTHING = Broadcast(round=0, weights={})


@dataclass(eq=False)
class _Actor:
    handle: Any
    """None once it has ended."""
    node: str = ""
    job: int = -1
    position: int = -1
    calling_since: float = 0.0


class RaySession(Supervisor):
    # Ray also ends actors for its own reasons, and blaming a client for one of those would change
    # the model. So the job first runs again whole.
    deaths_to_blame = 2
    queues_ahead = False

    def __init__(
        self, setup: WorkerConfig, workers: int, demand: dict[str, Any], patience: float
    ) -> None:
        super().__init__(
            setup,
            [WorkerSlot(number) for number in range(workers)],
            BroadcastCache(lambda weights: _put(messages.encode(weights))),
            BroadcastCache(lambda broadcast: _put(pickling.without_weights(broadcast))),
        )
        self._timed = bool(setup.client_timeout or setup.test_timeout)
        self._demand = demand
        self._patience = patience
        self._last_ready = time.monotonic()
        self._actors: dict[WorkerSlot, _Actor] = {}
        self._replies: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Not Ray's own pickle, which holds a tensor's whole storage for each view of it: a
        # thousand clients that are slices of one table would cost a thousand tables.
        payload, data = Payload.as_bytes(setup)
        path = [os.path.realpath(folder) for folder in sys.path]
        self._start = payload, _put(data), path, setup.device
        # The order of a set of strings is then the same in every worker.
        environment = {"env_vars": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}}
        self._actor_class: Any = ray.remote(runtime_env=environment, **demand)(RayWorker)
        for worker in self.workers:
            self.start_worker(worker)

    @property
    def starting(self) -> bool:
        """While the cluster has no room for some actors, the others do the work."""
        return not any(worker.ready for worker in self.workers)

    def start_worker(self, worker: WorkerSlot) -> None:
        actor = self._actors[worker] = _Actor(self._actor_class.remote())

        def started(node: str) -> None:
            actor.node = node
            self.worker_ready(worker)

        self._expect(worker, actor.handle.start.remote(*self._start, worker.number), started)

    def stop_worker(self, worker: WorkerSlot, cause: str = "its worker was ended") -> None:
        ray.kill(self._actors[worker].handle)
        worker.accepts_jobs = False
        actor = self._actors[worker] = replace(self._actors[worker], handle=None, calling_since=0)
        if not actor.node:
            return self.worker_lost(worker, cause)
        # A node that lost power looks like a client that crashed or hangs. Ask the node itself,
        # since `ray.nodes()` lists a dead one as alive for some seconds more.
        there: Any = NodeAffinitySchedulingStrategy(actor.node, soft=False)
        probe = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(lambda: None)
        return self._when_done(
            probe.remote(),
            lambda reply: self.worker_lost(worker, cause, blameless=bool(reply.exception())),
        )

    def status(self, worker: WorkerSlot) -> tuple[int, int, float]:
        actor = self._actors[worker]
        seconds = actor.calling_since and time.monotonic() - actor.calling_since
        return actor.job, actor.position, seconds

    def send(self, worker: WorkerSlot, pending: PendingJob) -> None:
        actor, weights, rest = self._actors[worker], pending.weights, pending.broadcast
        actor.job = -1
        reply = actor.handle.perform.remote(
            structs.replace(pending.job, broadcast=_NOTHING),
            self._timed or pending.deaths > 0,
            weights.value if weights and worker.lacks("weights", weights) else None,
            rest.value if worker.lacks("broadcast", rest) else None,
        )
        self._expect(worker, reply, partial(self._on_news, worker, pending.job.id))

    def receive(self, timeout: float) -> None:
        with suppress(queue.Empty):
            self._replies.get(timeout=timeout)()
        for _ in range(self._replies.qsize()):
            self._replies.get()()
        if not self.starting:
            self._last_ready = time.monotonic()
        elif time.monotonic() - self._last_ready > self._patience:
            raise RunFailed(
                f"Ray had no worker for {self._patience:g} seconds. Each needs {self._demand}, and "
                f"the cluster has {ray.available_resources()} free. Ask for less, add a node, or "
                "raise RayExecutor's patience."
            )

    def result(self, pending: PendingJob) -> Result:
        return messages.decode(pending.report.data, Result)

    def wake(self) -> None:
        self._replies.put(lambda: None)

    def close(self) -> None:
        for actor in self._actors.values():
            if actor.handle is not None and ray.is_initialized():
                ray.kill(actor.handle)
        super().close()

    def _on_news(self, worker: WorkerSlot, job: int, news: list[News]) -> None:
        actor = self._actors[worker]
        for item in news:
            if isinstance(item, Began):
                actor.job, actor.position = job, item.position
            elif isinstance(item, Calling):
                actor.calling_since = time.monotonic() if item.under_way else 0.0
            elif isinstance(item, LogEntry):
                item.handle()
            elif isinstance(item, Progress):
                self.job_progress(worker, item)
            else:
                return self.job_done(worker, job, item)
        return self._expect(worker, actor.handle.news.remote(), partial(self._on_news, worker, job))

    def _expect(self, worker: WorkerSlot, ref: Any, then: Callable[[Any], None]) -> None:
        """Pass an actor's reply on, unless the actor has been ended by then."""
        actor = self._actors[worker]

        def handle(reply: Future[Any]) -> None:
            if self._actors[worker] is not actor:
                return
            if (error := reply.exception()) is None:
                then(reply.result())
            elif isinstance(error, RayError) and not isinstance(error, RayTaskError):
                self.stop_worker(worker, f"its worker died: {error}")
            elif worker.ready:
                raise RunFailed(f"A Ray worker failed outside any client's turn.\n{error}")
            elif isinstance(cause := getattr(error, "cause", None), InvalidInput):
                raise RunFailed(f"A Ray worker cannot start: {cause}")
            else:
                raise RunFailed(
                    "A Ray worker cannot load the task, the model or the data. Every node needs "
                    "the same packages, and your own modules: install them, or connect with "
                    f"ray.init(runtime_env={{'working_dir': '.'}}).\n{error}"
                )

        self._when_done(ref, handle)

    def _when_done(self, ref: Any, then: Callable[[Future[Any]], None]) -> None:
        """Ray calls back on a thread of its own, and `then` runs on the engine's."""
        ref.future().add_done_callback(lambda reply: self._replies.put(partial(then, reply)))


def _put(data: bytes) -> Any:
    """Ray copies it once to a node, whose actors read an array straight from shared memory."""
    return ray.put(np.frombuffer(data, np.uint8))
