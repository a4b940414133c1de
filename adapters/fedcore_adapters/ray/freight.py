"""What goes into Ray's object store. Each piece is put once, and Ray copies it once to a node."""

import itertools
import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import ray
import torch
from msgspec import Struct, structs
from numpy.typing import NDArray

from fedcore.executors.payload import PayloadWriter, PickleLocation
from fedcore.executors.protocol import TorchSettings
from fedcore.executors.shared_memory import nameless_file
from fedcore.ports.executor import WorkerConfig
from fedcore_adapters import frames

Bytes = NDArray[np.uint8]
"""Ray reads an array straight from shared memory, where it would copy a `bytes`."""


def to_array(message: Any) -> Bytes:
    return frames.encode(message).numpy()


def from_array(array: Bytes, kind: Any) -> Any:
    """The store's memory is read-only, so the tensors are views of one copy."""
    frame = torch.empty(len(array), dtype=torch.uint8, device="cpu")
    np.copyto(frame.numpy(), array)
    return frames.decode(frame, kind)


class Shipment(Struct, frozen=True):
    """The cargo that worker processes map, as one object.

    Ray's own pickle holds a tensor's whole storage for each view of it, so a thousand clients that
    are slices of one table would cost a thousand tables.
    """

    cargo: Bytes
    model: PickleLocation
    setup: PickleLocation
    device: str
    settings: TorchSettings
    import_path: list[str]

    @classmethod
    def of(cls, setup: WorkerConfig) -> "Shipment":
        with os.fdopen(nameless_file(), "rb") as file:
            packer = PayloadWriter(file.fileno())
            model = packer.pack("The model", setup.model)
            rest = packer.pack("The task or the data", structs.replace(setup, model=None))
            cargo = np.frombuffer(file.read(), np.uint8)
        path = [os.path.realpath(folder) for folder in sys.path]
        return cls(cargo, model, rest, setup.device, TorchSettings.current(), path)


class Parcel:
    """A value in the object store, which frees it when the last job that holds this has gone."""

    def __init__(self, key: int, source: object, data: Bytes) -> None:
        self.key = key
        self.ref = ray.put(data)
        self._source = source  # While it lives, nothing else can have its `id`.


class Depot:
    """Gives the same parcel for the same object, while a job needs it or it is the newest."""

    def __init__(self, encode: Callable[[Any], Bytes]) -> None:
        self._encode = encode
        self._keys = itertools.count()
        self._parcels: WeakValueDictionary[int, Parcel] = WeakValueDictionary()
        self._newest: Parcel | None = None

    def parcel(self, source: object) -> Parcel:
        self._newest = self._parcels.get(id(source))
        if self._newest is None:
            self._newest = Parcel(next(self._keys), source, self._encode(source))
            self._parcels[id(source)] = self._newest
        return self._newest
