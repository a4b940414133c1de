"""Memory that the host and its workers share.

It lives in files without a name, so the system frees it when the last process ends, however that
happens.
"""

import math
import mmap
import os
import tempfile
import weakref

import torch
from msgspec import Struct

from fedcore.weights import ALIGNMENT, Layout, Specs, Weights

_LOANS = 3
"""Enough for a round's weights, the last round's and a checkpoint. Each costs a descriptor."""


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fedcore")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Region(Struct, frozen=True, array_like=True):
    offset: int
    size: int


class SharedTensorPool:
    """Regions of a shared file, each of which holds a model's weights or a sum of its deltas.

    A tensor has the same offset in both, so the driver can turn a sum into the next weights in
    place, and no model is copied.
    """

    def __init__(self, file: int, layout: Layout) -> None:
        self._file = file
        self._weights, self._deltas = layout.tensors, layout.deltas()
        self._offsets: dict[str, int] = {}
        size = 0
        for name, spec in (self._weights | self._deltas).items():
            self._offsets[name] = size
            size += rounded_up(spec.nbytes, ALIGNMENT)
        self._size = size
        self._mapped: dict[Region, tuple[mmap.mmap, Weights, Weights]] = {}
        self._free: list[Region] = []
        self._holding: set[Region] = set()
        self._loans: dict[Region, weakref.ref[memoryview]] = {}

    def weights(self, region: Region) -> Weights:
        return self._map(region)[1]

    def deltas(self, region: Region) -> Weights:
        return self._map(region)[2]

    def acquire(self) -> Region:
        """A region that is not in use. Only the host may call this and the methods below."""
        self._reclaim()
        return self._free.pop() if self._free else extend(self._file, self._size)

    def release(self, region: Region) -> None:
        self._holding.discard(region)
        if region not in self._loans:
            self._free.append(region)

    def lend(self, region: Region) -> Weights | None:
        """The region's deltas, as tensors that release it when the last of them is gone."""
        self._reclaim()
        if len(self._loans) >= _LOANS:
            return None
        loan = memoryview(self._map(region)[0])
        self._loans[region] = weakref.ref(loan)
        return self._tensors(loan, self._deltas)

    def holding(self, weights: Weights) -> Region:
        """A region with these weights, to be released. They may lie in a lent one already."""
        for region in self._loans.keys() - self._holding:
            places = self.deltas(region).items()
            if all(weights[name].data_ptr() == place.data_ptr() for name, place in places):
                break
        else:
            region = self.acquire()
        self._holding.add(region)
        for name, place in self.weights(region).items():
            if place.data_ptr() != weights[name].data_ptr():
                place.copy_(weights[name])
        return region

    def clear(self) -> None:
        self._mapped.clear()

    def _reclaim(self) -> None:
        for region in [each for each, loan in self._loans.items() if loan() is None]:
            del self._loans[region]
            self._free.append(region)

    def _map(self, region: Region) -> tuple[mmap.mmap, Weights, Weights]:
        if region not in self._mapped:
            memory = mapped(self._file, region)
            weights = self._tensors(memory, self._weights)
            self._mapped[region] = memory, weights, self._tensors(memory, self._deltas)
        return self._mapped[region]

    def _tensors(self, memory: mmap.mmap | memoryview, specs: Specs) -> Weights:
        return {
            name: torch.frombuffer(
                memory, dtype=spec.torch_dtype, count=count, offset=self._offsets[name]
            ).view(spec.shape)
            if (count := math.prod(spec.shape))
            else spec.zeros()
            for name, spec in specs.items()
        }


def extend(file: int, size: int) -> Region:
    region = Region(os.fstat(file).st_size, rounded_up(size + 1, mmap.ALLOCATIONGRANULARITY))
    os.ftruncate(file, region.offset + region.size)
    return region


def mapped(file: int, region: Region) -> mmap.mmap:
    return mmap.mmap(file, region.size, offset=region.offset)
