"""One byte plane, made as small as is worth the time: raw, as a zstd frame, or as nibbles.

Exponents, and the high bytes of differences, nearly all fall among 16 neighbouring values. Then
the low nibbles of two bytes make one symbol and the high nibbles are almost all zero. zstd has
half as many symbols to code and meets no accidental repeats, which more than doubles its speed
and also comes closer to the entropy.
"""

import math
import struct
from itertools import accumulate
from operator import sub

import numpy as np
import zstandard

from fedcore.codec.dtypes import Bytes
from fedcore.codec.header import damaged
from fedcore.codec.workspace import Workspace

_FRAME, _NIBBLES = b"\0", b"\1"
_NIBBLE_FIELDS = struct.Struct("<cBI")  # the mode, the window's first value, the first length

_SHORTEST_CODED = 64
_SHORTEST_SAMPLED = 2**14
_SAMPLE = 1024
_HISTOGRAM_STARTS = 256 * np.arange(8).reshape(8, 1)
# Two bytes of noise are equal with chance 1/256. Near that, Huffman codes would save under 2%.
_NOISE = 1.15 / 256
_WINDOW = 16
_WINDOW_SHARE = 0.997


def shrink(planes: Bytes, space: Workspace) -> list[list[memoryview]]:
    """The parts of each plane's stored form: the plane itself, or something shorter."""
    length = planes.shape[1]
    if length < _SHORTEST_CODED:
        return [[plane.data] for plane in planes]
    if length < _SHORTEST_SAMPLED:
        return [_shrink(plane, None, space) for plane in planes]
    # An odd step does not keep to one column of a matrix.
    sample = planes[:, :: length // _SAMPLE | 1] + _HISTOGRAM_STARTS[: len(planes)]
    counts = np.bincount(sample.ravel(), minlength=256 * len(planes)).reshape(-1, 256)
    total = sample.shape[1]
    # From here in plain Python: NumPy would drop the GIL for each tiny step, and every such
    # drop wakes a waiting thread for nothing.
    return [
        [plane.data] if _is_noise(row, total) else _shrink(plane, _window(row, total), space)
        for plane, row in zip(planes, counts.tolist(), strict=True)
    ]


def _shrink(plane: Bytes, start: int | None, space: Workspace) -> list[memoryview]:
    if start is None:
        parts = [_FRAME, space.compressor.compress(plane.data)]
    else:
        parts = _pack_nibbles(plane, start, space)
    shorter = sum(map(len, parts)) < len(plane)
    return [memoryview(part) for part in parts] if shorter else [plane.data]


def expand(stored: memoryview, out: Bytes, space: Workspace) -> Bytes:
    """The plane. It is as long as `out`, and lies there if it has no cheaper place."""
    if len(stored) == len(out):
        return np.frombuffer(stored, np.uint8)
    if stored[:1] == _FRAME:
        return _decompress(stored[1:], len(out), space)
    if stored[:1] != _NIBBLES or len(stored) < _NIBBLE_FIELDS.size:
        raise damaged("a plane has no known mode")
    _, start, length = _NIBBLE_FIELDS.unpack_from(stored)
    frames, half = stored[_NIBBLE_FIELDS.size :], (len(out) + 1) // 2
    low, high = _decompress(frames[:length], half, space), _decompress(frames[length:], half, space)
    _exchange(low, high, out[:half], out[half:], space)
    out += start
    return out


def _is_noise(counts: list[int], total: int) -> bool:
    equal_pairs = round(math.hypot(*counts) ** 2) - total
    return equal_pairs < _NOISE * total**2


def _window(counts: list[int], total: int) -> int | None:
    """The first of 16 neighbouring values that hold nearly all of the sample, if any do."""
    sums = list(accumulate(counts, initial=0))
    held = list(map(sub, sums[_WINDOW:], sums))
    start = held.index(max(held))
    if held[start] < _WINDOW_SHARE * total or total in counts:
        return None
    # Where it costs nothing, leave room for values just above the sample's highest.
    return start + 1 if start + 1 < len(held) and held[start + 1] == held[start] else start


def _pack_nibbles(plane: Bytes, start: int, space: Workspace) -> list[bytes]:
    half = (len(plane) + 1) // 2
    values = space.array("nibbles", 2 * half)
    values[-1] = 0
    np.subtract(plane, start, out=values[: len(plane)])
    first, second = values[:half], values[half:]
    _exchange(first, second, first, second, space)
    low, high = space.compressor.compress(first.data), space.compressor.compress(second.data)
    return [_NIBBLE_FIELDS.pack(_NIBBLES, start, len(low)), low, high]


def _exchange(
    first: Bytes, second: Bytes, new_first: Bytes, new_second: Bytes, space: Workspace
) -> None:
    """Swap the high nibbles of `first` with the low nibbles of `second`. Its own inverse.

    `new_second` may be one byte short.
    """
    # NumPy shifts single bytes slowly, and the mask removes what crosses between them.
    wide = space.array("spare", (len(first) + 3) // 4, 4)
    change = space.array("spare", len(first))
    change[:] = first
    np.right_shift(wide, 4, out=wide)
    np.bitwise_xor(change, second, out=change)
    np.bitwise_and(wide, 0x0F0F0F0F, out=wide)
    np.bitwise_xor(second[: len(new_second)], change[: len(new_second)], out=new_second)
    np.left_shift(wide, 4, out=wide)
    np.bitwise_xor(first, change, out=new_first)


def _decompress(frame: memoryview, size: int, space: Workspace) -> Bytes:
    try:
        # zstandard allocates what a frame claims, and holds the frame to that claim.
        if frame[:4] != zstandard.FRAME_HEADER or zstandard.frame_content_size(frame) != size:
            raise damaged("a plane claims the wrong size")
        plane = space.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise damaged(f"a plane cannot be decompressed ({error})") from None
    return np.frombuffer(plane, np.uint8)
