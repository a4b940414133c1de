"""The model, the data and the task, written once for all workers.

Tensors and arrays lie beside the pickle in a shared file, which each worker maps copy-on-write:
data sets and frozen weights are in memory once, and a worker that writes to one gets its own page.
"""

import io
import mmap
import os
import pickle
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from msgspec import Struct, structs
from torch import Tensor
from torch.storage import TypedStorage, UntypedStorage

from fedcore.executors import subprocess_pickling
from fedcore.executors.shared_memory import Region, nameless_file, rounded_up
from fedcore.executors.torch_settings import TorchSettings
from fedcore.ports.executor import WorkerConfig
from fedcore.weights import ALIGNMENT, raw_bytes, torch_private
from fedcore.weights.devices import is_spread, make_current, require_device
from fedcore.weights.modules import named_tensors
from fedcore.work import logs
from fedcore.work.client import Observer
from fedcore.work.pickling import Pickler
from fedcore.work.runner import Runner

_PRIVATE_BYTES = 1 << 12
"""A storage up to this size is copied, since a mapped one cannot grow as a buffer may."""
_LARGEST_WRITE = 1 << 30
"""macOS refuses a write of 2 GiB or more."""


class PickleLocation(Struct, frozen=True):
    """Where one pickled value lies in the file."""

    pickle: Region
    arrays: list[Region]


class Payload(Struct, frozen=True):
    """The model, the task and the data, written once for all workers.

    The host calls `write` or `as_bytes`, and each worker calls `runner`. It also carries torch's
    global settings and the levels of loggers. It uses pickle, so send it only to workers that you
    started.
    """

    model: PickleLocation
    """Where the pickled model lies in the file."""
    rest: PickleLocation
    """Where the rest of the `WorkerConfig` lies."""
    settings: TorchSettings
    """torch's global settings in the host."""
    log_levels: dict[str, int]
    """The levels of the host's loggers."""

    @classmethod
    def write(cls, setup: WorkerConfig, file: int) -> "Payload":
        """Write `setup` to an open file descriptor, which workers on this machine then map."""
        spread = is_spread(setup.model, torch.device(setup.device))
        writer, live = PayloadWriter(file, keeps_cards=spread), dict(named_tensors(setup.model))
        model = writer.pack("The model", setup.model, [live[n] for n in setup.terms.layout.tensors])
        rest = writer.pack("The task or the data", structs.replace(setup, model=None))
        return cls(model, rest, TorchSettings.current(setup.device), logs.levels())

    @classmethod
    def as_bytes(cls, setup: WorkerConfig) -> tuple["Payload", bytes]:
        """Give the payload and its file's bytes, for a worker on another machine."""
        with os.fdopen(nameless_file(), "rb") as file:
            return cls.write(setup, file.fileno()), file.read()

    def runner(
        self, data: int | memoryview, device: str, observer: Observer, worker: int
    ) -> Runner:
        """Set this process up as a worker. `data` is the file, or its bytes."""
        self.settings.apply()
        subprocess_pickling.install()
        logs.forward(self.log_levels, observer.log_entry)
        if not isinstance(file := data, int):
            with os.fdopen(file := nameless_file(), "wb", closefd=False) as copy:
                copy.write(cast(memoryview, data))
        place = torch.device(device)
        require_device(place)
        make_current(place)
        setup: WorkerConfig = structs.replace(unpack(file, self.rest, place), device=device)
        torch.set_num_threads(setup.threads)
        if setup.client_timeout is not None:
            # The first optimizer takes seconds to import what it needs, which is no client's fault.
            torch.optim.SGD([torch.zeros(1)]).step()
        return Runner(setup, observer, partial(unpack, file, self.model, place), worker)


class PayloadWriter:
    def __init__(self, file: int, *, keeps_cards: bool = False) -> None:
        self._file = file
        self._keeps_cards = keeps_cards
        self._end = 0
        self._storages: dict[int, tuple[UntypedStorage, Region]] = {}

    def pack(self, what: str, value: Any, blank: Iterable[Tensor] = ()) -> PickleLocation:
        """The `blank` tensors arrive with any values, for a worker that sets them before use."""
        whole = (tensor for tensor in blank if tensor.nbytes == tensor.untyped_storage().nbytes())
        unread = [tensor.untyped_storage() for tensor in whole if tensor.is_contiguous()]
        arrays: list[Region] = []
        stream = io.BytesIO()
        pickler = Pickler(stream, buffer_callback=lambda data: arrays.append(self._put(data.raw())))
        if torch_private.SHARES_STORAGES:
            blank_ids = set(map(torch_private.storage_id, unread))
            pickler.persistent_id = partial(self._storage, blank_ids)
        pickler.send(what, value)
        return PickleLocation(self._put(stream.getbuffer()), arrays)

    def _storage(self, blank: set[int], value: Any) -> Any:
        if not isinstance(value, TypedStorage | UntypedStorage):
            return None
        dtype = value.dtype if isinstance(value, TypedStorage) else None
        key = torch_private.storage_id(storage := torch_private.untyped(value))
        stays = self._keeps_cards or storage.device.type == "cpu"
        place = str(storage.device) if stays else None
        if key in blank:
            return -key, storage.nbytes(), dtype, place
        if key not in self._storages:  # Holding it keeps its address from being reused.
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._storages[key] = storage, self._put(raw_bytes(data))
        region = self._storages[key][1]
        return region.offset, region.size, dtype, place

    def _put(self, data: memoryview) -> Region:
        region = Region(self._end, data.nbytes)
        written = 0
        while written < region.size:
            piece = data[written : written + _LARGEST_WRITE]
            written += os.pwrite(self._file, piece, region.offset + written)
        self._end = rounded_up(region.offset + region.size + 1, ALIGNMENT)
        return region


def unpack(file: int, location: PickleLocation, device: torch.device) -> Any:
    """A fresh copy of the value. What was on an accelerator goes to this worker's `device`,
    unless the writer kept its card."""
    memory = mmap.mmap(file, 0, access=mmap.ACCESS_COPY)
    storages: dict[int, UntypedStorage] = {}

    def part(region: Region) -> memoryview:
        return memoryview(memory)[region.offset : region.offset + region.size]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            offset, size, dtype, place = pid
            if offset not in storages:
                if offset < 0 or not size:
                    data = torch.empty(size, dtype=torch.uint8)
                else:
                    data = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)
                    data = data.clone() if size <= _PRIVATE_BYTES else data
                storages[offset] = data.to(place or device).untyped_storage()
            if dtype is None:
                return storages[offset]
            return torch_private.typed(storages[offset], dtype)

    arrays = [part(region) for region in location.arrays]
    return Unpickler(io.BytesIO(part(location.pickle)), buffers=arrays).load()
