"""Memory that the host and its workers share.

It lives in files without a name, so the system frees it when the last process ends, however that
happens.
"""

import math
import mmap
import os
import tempfile

import torch
from msgspec import Struct

from fedcore.weights import Specs, Weights

ALIGNMENT = 64
"""As torch's own allocator has it. Some kernels round differently on other alignments."""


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


class Shelf:
    """Regions of a shared file that each hold one set of tensors of the same specs."""

    def __init__(self, file: int, specs: Specs) -> None:
        self._file = file
        self._specs = specs
        self._offsets: dict[str, int] = {}
        size = 0
        for name, spec in specs.items():
            self._offsets[name] = size
            size += rounded_up(math.prod(spec.shape) * spec.torch_dtype.itemsize, ALIGNMENT)
        self._size = size
        self._views: dict[Region, Weights] = {}
        self._free: list[Region] = []

    def acquire(self) -> Region:
        """A region that is not in use. Only the host may ask."""
        return self._free.pop() if self._free else extend(self._file, self._size)

    def release(self, region: Region) -> None:
        self._free.append(region)

    def tensors(self, region: Region) -> Weights:
        if region not in self._views:
            memory = torch.frombuffer(mapped(self._file, region), dtype=torch.uint8)
            self._views[region] = {
                name: memory[self._offsets[name] :]
                .view(spec.torch_dtype)[: math.prod(spec.shape)]
                .view(spec.shape)
                for name, spec in self._specs.items()
            }
        return self._views[region]

    def clear(self) -> None:
        self._views.clear()


def extend(file: int, size: int) -> Region:
    region = Region(os.fstat(file).st_size, rounded_up(size + 1, mmap.ALLOCATIONGRANULARITY))
    os.ftruncate(file, region.offset + region.size)
    return region


def mapped(file: int, region: Region) -> mmap.mmap:
    return mmap.mmap(file, region.size, offset=region.offset)
