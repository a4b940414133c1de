"""Running clients in long-lived worker processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch

from fedcore.errors import InvalidInput
from fedcore.executors.cores import usable_cores
from fedcore.executors.fork_server import ForkServer, KeptServer, current_place
from fedcore.executors.payload import Payload
from fedcore.executors.pool import ProcessPool
from fedcore.executors.protocol import STATUS, WorkerInit
from fedcore.executors.shared_memory import extend, nameless_file
from fedcore.executors.worker_process import WorkerProcess
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.ports.task import Task
from fedcore.settings import checks
from fedcore.work.runner import require_data


class Processes:
    """Workers that share the weights and the data, and each sum their own blocks of clients.

    Without `workers`, there is one for each `threads` usable cores, or one for each visible GPU,
    and never more than a round has clients.

    Inside `with Processes() as pool`, torch is imported once for all federations that are given
    `executor=pool`. Each still gets new workers, and so inherits nothing from another.
    """

    SUPPORTED = os.name == "posix"
    _kept: KeptServer | None = None
    _entered = 0

    def __init__(self, workers: int | None = None) -> None:
        if not self.SUPPORTED:
            raise InvalidInput("Processes needs Linux or macOS. Pass executors.InProcess().")
        self.workers = (
            None if workers is None else checks.whole_number("workers", workers, at_least=1)
        )

    def __enter__(self) -> Self:
        if not self._entered:
            self._kept = KeptServer()
            self._kept.start()
        self._entered += 1
        return self

    def __exit__(self, *failure: object) -> None:
        """A run that is still under way keeps its workers until it ends."""
        self._entered -= 1
        if not self._entered and (kept := self._kept) is not None:
            self._kept = None
            kept.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the `with` block."""
        return {key: value for key, value in vars(self).items() if key not in ("_kept", "_entered")}

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[ProcessPool]:
        require_data(setup, "Processes")
        device = torch.device(setup.device)
        devices = spread(device, _visible(device))
        room = usable_cores() // setup.threads if device.type == "cpu" else len(devices)
        count = self.workers or max(1, min(room, venue.cohort))
        with ExitStack() as stack:
            server, place = self._server(setup), current_place()
            stack.callback(lambda: server.release())  # It may have been replaced by then.
            stack.callback(os.close, payload_file := nameless_file())
            stack.callback(os.close, shared_file := nameless_file())
            payload = Payload.write(setup, payload_file)
            statuses = [extend(shared_file, STATUS.size) for _ in range(count)]

            def spawn(index: int) -> WorkerProcess:
                nonlocal server
                if not server.is_alive():
                    dead, server = server, self._server(setup)
                    dead.release()
                init = WorkerInit(index, devices[index % len(devices)], payload, statuses[index])
                return WorkerProcess(partial(server.fork, place), init, payload_file, shared_file)

            stack.callback((pool := ProcessPool(count, spawn, shared_file, setup)).close)
            for worker in pool.workers:
                pool.start_worker(worker)
            yield pool

    def _server(self, setup: WorkerConfig) -> ForkServer:
        if (kept := self._kept) is not None and (server := kept.get(setup.threads)) is not None:
            return server
        optimizers = setup.client_timeout is not None or uses_optimizers(setup.task)
        return ForkServer(setup.threads, optimizers=optimizers)


def uses_optimizers(task: Task) -> bool:
    """What the task declares. One that makes no `torch.optim` optimizer starts a second sooner."""
    return bool(getattr(task, "uses_optimizers", True))


def spread(device: torch.device, visible: int) -> list[str]:
    """The devices that workers take in turn: "cuda" means all of them, and "cuda:1" that one."""
    if device.type == "cpu" or device.index is not None or visible < 2:
        return [str(device)]
    return [f"{device.type}:{index}" for index in range(visible)]


def _visible(device: torch.device) -> int:
    return int(torch.get_device_module(device).device_count())
