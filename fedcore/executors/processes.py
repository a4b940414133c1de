"""Running clients in long-lived worker processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from msgspec import structs

from fedcore import checks
from fedcore.errors import InvalidInput
from fedcore.executors.cargo import Packer
from fedcore.executors.child import Child
from fedcore.executors.cores import usable_cores
from fedcore.executors.mailroom import Mailroom
from fedcore.executors.pool import Pool
from fedcore.executors.protocol import STATUS, TorchSettings, Welcome
from fedcore.executors.shared_memory import extend, nameless_file
from fedcore.modules import named_tensors
from fedcore.ports.executor import Setup, Venue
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
    def open(self, setup: Setup, venue: Venue) -> Iterator[Pool]:
        require_data(setup, "Processes")
        device = torch.device(setup.device)
        devices = spread(device, _visible(device))
        room = usable_cores() // setup.threads if device.type == "cpu" else len(devices)
        count = self.workers or max(1, min(room, venue.cohort))
        with ExitStack() as stack:
            stack.callback(os.close, cargo_file := nameless_file())
            stack.callback(os.close, shared_file := nameless_file())
            packer = Packer(cargo_file)
            live = dict(named_tensors(setup.model))
            model = packer.pack(
                "The model", setup.model, map(live.__getitem__, setup.terms.layout.tensors)
            )
            rest = packer.pack("The task or the data", structs.replace(setup, model=None))
            del packer
            statuses = [extend(shared_file, STATUS.size) for _ in range(count)]
            settings = TorchSettings.current()

            def spawn(index: int) -> Child:
                place = devices[index % len(devices)]
                welcome = Welcome(index, place, rest, model, statuses[index], settings)
                return Child(welcome, cargo_file, shared_file, setup.threads)

            pool = Pool(count, spawn, Mailroom(shared_file, setup.terms), setup)
            stack.callback(pool.close)
            pool.start()
            yield pool


def spread(device: torch.device, visible: int) -> list[str]:
    """The devices that workers take in turn: "cuda" means all of them, and "cuda:1" that one."""
    if device.type == "cpu" or device.index is not None or visible < 2:
        return [str(device)]
    return [f"{device.type}:{index}" for index in range(visible)]


def _visible(device: torch.device) -> int:
    return int(torch.get_device_module(device).device_count())
