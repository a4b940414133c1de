"""What one thread needs to code chunks, kept between calls because fresh memory is slow."""

from typing import Any

import numpy as np
import zstandard

from fedcore.codec.dtypes import UNSIGNED
from fedcore.codec.layout import CHUNK_BYTES

# Weights have skewed bytes but hardly any repeats, so the search for matches is all but off
# and zstd's Huffman stage does the work.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    chain_log=6,
    search_log=1,
    min_match=7,
    write_content_size=True,
)
_MOST_IDLE = 4


class Workspace:
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()
        self._buffers: dict[str, memoryview] = {}

    def array(self, buffer: str, shape: int | tuple[int, ...], width: int = 1) -> np.ndarray[Any]:
        """Unsigned words, up to a chunk of them, that overlap all others of the same `buffer`."""
        if buffer not in self._buffers:
            self._buffers[buffer] = np.empty(CHUNK_BYTES, np.uint8).data
        return np.ndarray(shape, UNSIGNED[width], self._buffers[buffer])


_idle: list[Workspace] = []


def borrow() -> Workspace:
    """Not thread-local, since a file's `write` may itself encode."""
    try:
        return _idle.pop()
    except IndexError:
        return Workspace()


def give_back(space: Workspace) -> None:
    if len(_idle) < _MOST_IDLE:
        _idle.append(space)
