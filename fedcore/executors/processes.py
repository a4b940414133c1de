"""Running clients in long-lived worker processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fedcore.errors import InvalidInput
from fedcore.executors.cores import usable_cores
from fedcore.executors.payload import Payload
from fedcore.executors.pool import ProcessPool
from fedcore.executors.protocol import STATUS, WorkerInit
from fedcore.executors.shared_memory import extend, nameless_file
from fedcore.executors.worker_process import WorkerProcess
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.settings import checks
from fedcore.work.runner import require_data


class Processes:
    """Workers that share the weights and the data, and each sum their own blocks of clients.

    Without `workers`, there is one for each `threads` usable cores, or one for each visible GPU,
    and never more than a round has clients.
    """

    SUPPORTED = os.name == "posix"

    def __init__(self, workers: int | None = None) -> None:
        if not self.SUPPORTED:
            raise InvalidInput("Processes needs Linux or macOS. Pass executors.InProcess().")
        self.workers = (
            None if workers is None else checks.whole_number("workers", workers, at_least=1)
        )

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[ProcessPool]:
        require_data(setup, "Processes")
        device = torch.device(setup.device)
        devices = spread(device, _visible(device))
        room = usable_cores() // setup.threads if device.type == "cpu" else len(devices)
        count = self.workers or max(1, min(room, venue.cohort))
        with ExitStack() as stack:
            stack.callback(os.close, payload_file := nameless_file())
            stack.callback(os.close, shared_file := nameless_file())
            payload = Payload.write(setup, payload_file)
            statuses = [extend(shared_file, STATUS.size) for _ in range(count)]

            def spawn(index: int) -> WorkerProcess:
                init = WorkerInit(index, devices[index % len(devices)], payload, statuses[index])
                return WorkerProcess(init, payload_file, shared_file, setup.threads)

            stack.callback((pool := ProcessPool(count, spawn, shared_file, setup)).close)
            for worker in pool.workers:
                pool.start_worker(worker)
            yield pool


def spread(device: torch.device, visible: int) -> list[str]:
    """The devices that workers take in turn: "cuda" means all of them, and "cuda:1" that one."""
    if device.type == "cpu" or device.index is not None or visible < 2:
        return [str(device)]
    return [f"{device.type}:{index}" for index in range(visible)]


def _visible(device: torch.device) -> int:
    return int(torch.get_device_module(device).device_count())
