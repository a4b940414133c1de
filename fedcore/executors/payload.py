"""The model, the data and the task, written once for all workers.

Tensors and arrays lie beside the pickle in a shared file, which each worker maps copy-on-write:
data sets and frozen weights are in memory once, and a worker that writes to one gets its own page.
"""

import io
import mmap
import os
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.storage import TypedStorage, UntypedStorage

from fedcore.executors.shared_memory import ALIGNMENT, Region, rounded_up
from fedcore.weights import raw_bytes
from fedcore.work.pickling import Pickler


class PickleLocation(Struct, frozen=True):
    """Where one pickled value lies in the file."""

    pickle: Region
    arrays: list[Region]


class PayloadWriter:
    def __init__(self, file: int) -> None:
        self._file = file
        self._end = 0
        self._blank: set[int] = set()
        self._storages: dict[int, tuple[UntypedStorage, Region]] = {}

    def pack(self, what: str, value: Any, blank: Iterable[Tensor] = ()) -> PickleLocation:
        """The `blank` tensors arrive with any values, for a worker that sets them before use."""
        whole = (tensor for tensor in blank if tensor.nbytes == tensor.untyped_storage().nbytes())
        self._blank = {t.untyped_storage()._cdata for t in whole if t.is_contiguous()}
        arrays: list[Region] = []
        stream = io.BytesIO()
        pickler = Pickler(stream, buffer_callback=lambda data: arrays.append(self._put(data.raw())))
        pickler.persistent_id = self._storage
        pickler.send(what, value)
        return PickleLocation(self._put(stream.getbuffer()), arrays)

    def _storage(self, value: Any) -> Any:
        if not isinstance(value, TypedStorage | UntypedStorage):
            return None
        dtype = value.dtype if isinstance(value, TypedStorage) else None
        storage = value._untyped_storage if isinstance(value, TypedStorage) else value
        if storage._cdata in self._blank:
            return -storage._cdata, storage.nbytes(), dtype, storage.device.type
        if storage._cdata not in self._storages:  # Holding it keeps its address from being reused.
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._storages[storage._cdata] = storage, self._put(raw_bytes(data))
        region = self._storages[storage._cdata][1]
        return region.offset, region.size, dtype, storage.device.type

    def _put(self, data: memoryview) -> Region:
        region = Region(self._end, data.nbytes)
        written = 0
        while written < region.size:
            written += os.pwrite(self._file, data[written:], region.offset + written)
        self._end = rounded_up(region.offset + region.size + 1, ALIGNMENT)
        return region


def unpack(file: int, manifest: PickleLocation, device: torch.device) -> Any:
    """A fresh copy of the value. What was on an accelerator goes to this worker's `device`."""
    memory = mmap.mmap(file, 0, access=mmap.ACCESS_COPY)
    storages: dict[int, UntypedStorage] = {}

    def part(region: Region) -> memoryview:
        return memoryview(memory)[region.offset : region.offset + region.size]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            offset, size, dtype, kind = pid
            if offset not in storages:
                if offset < 0 or not size:
                    data = torch.empty(size, dtype=torch.uint8)
                else:
                    data = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)
                storages[offset] = (data if kind == "cpu" else data.to(device)).untyped_storage()
            if dtype is None:
                return storages[offset]
            return TypedStorage(wrap_storage=storages[offset], dtype=dtype, _internal=True)

    arrays = [part(region) for region in manifest.arrays]
    return Unpickler(io.BytesIO(part(manifest.pickle)), buffers=arrays).load()
