"""Large results in huge pages.

The first touch of ordinary 4 KiB pages can cost as much as all of the coding. NumPy asks Linux
for huge pages from 4 MiB up; `bytes` and torch do not.
"""

import ctypes
import io
import mmap
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from fedcore.codec.dtypes import Bytes

HUGE_BYTES = 4 * 2**20
_HUGE_PAGE = 2 * 2**20
_SLAB_BYTES = 32 * 2**20
_ALIGNMENT = 64


class MemoryFile:
    """A `BytesIO` of known capacity that several threads can fill at once."""

    def __init__(self, capacity: int) -> None:
        # CPython adopts these untouched bytes, and later hands them out again, without a copy.
        self._file = io.BytesIO(bytes(capacity))
        self._array = np.frombuffer(self._file.getbuffer(), np.uint8)
        self._length = 0
        _ask_for_huge_pages(self._array)

    def append(self, parts: list[memoryview]) -> Callable[[], object]:
        """Set the next bytes aside for these parts. The function returned copies them there."""
        start = self._length
        self._length += sum(map(len, parts))
        return partial(np.concatenate, parts, out=self._array[start : self._length])

    def getvalue(self) -> bytes:
        """What was written. This ends the writing."""
        del self._array
        self._file.truncate(self._length)
        return self._file.getvalue()


class Slabs:
    """Memory for decoded tensors. Those too small for huge pages of their own share a slab."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._free = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Bytes:
        expected, self._expected = self._expected, self._expected - nbytes
        if nbytes >= _SLAB_BYTES // 4 or (expected < HUGE_BYTES and nbytes > len(self._free)):
            return _aligned(nbytes)
        if nbytes > len(self._free):
            self._free = _aligned(min(expected, _SLAB_BYTES))
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _ALIGNMENT :]
        return taken


def _aligned(nbytes: int) -> Bytes:
    alignment = _HUGE_PAGE if nbytes >= HUGE_BYTES else _ALIGNMENT
    array = np.empty(nbytes + alignment, np.uint8)
    start = -array.ctypes.data % alignment
    return array[start : start + nbytes]


def _ask_for_huge_pages(array: Bytes) -> None:
    """Only advice: where the system declines, pages are of the usual size."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = array[-array.ctypes.data % mmap.PAGESIZE :]
        address, length = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_HUGEPAGE)
