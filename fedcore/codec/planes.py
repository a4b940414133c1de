"""Words to byte planes and back, in NumPy. Plane 0 holds the lowest byte of every word.

Words are halved level by level, because NumPy narrows and widens whole arrays several times
faster than it copies every second or fourth byte.
"""

from collections.abc import Sequence

import numpy as np

from fedcore.codec.dtypes import SIGNED, Bytes, Words
from fedcore.codec.layout import Chunk
from fedcore.codec.workspace import Workspace


def split(chunk: Chunk, words: Words, base: Words | None, space: Workspace) -> Bytes:
    """One row for each plane, valid until the workspace's next chunk."""
    width, count = chunk.width, chunk.words
    current, other = "even", "odd"
    if base is not None:
        words = np.subtract(words, base, out=space.array(current, count, width))
        _zigzag(words, space.array("spare", count, width))
    rows = words.reshape(1, count)
    while width > 1:
        if width == 2 and chunk.rotated:
            # The caller's own words must stay as they are.
            rotated = space.array(current, rows.shape, width)
            _rotate(rows[-1], 1, space.array("spare", count, width), out=rotated[-1])
            rows = rotated
        width //= 2
        current, other = other, current
        halves = space.array(current, (2 * len(rows), count), width)
        halves[0::2] = rows
        np.right_shift(rows, 8 * width, out=halves[1::2], casting="unsafe")
        rows = halves
    return rows.view(np.uint8)


def merge(
    chunk: Chunk, planes: Sequence[Bytes], base: Words | None, out: Words, space: Workspace
) -> None:
    """The inverse of `split`."""
    width, count = 1, chunk.words
    current, other = "even", "odd"
    rows: Sequence[Words] = planes
    if chunk.width == 1:
        out[:] = planes[0]
    while width < chunk.width:
        width *= 2
        current, other = other, current
        spare = space.array("spare", count, width)
        last = width == chunk.width
        joined = [out] if last else list(space.array(current, (len(rows) // 2, count), width))
        for row, low, high in zip(joined, rows[0::2], rows[1::2], strict=True):
            np.bitwise_or(_shift_left(high, 4 * width, out=row), low, out=row)
        if width == 2 and chunk.rotated:
            _rotate(joined[-1], 15, spare, out=joined[-1])
        rows = joined
    if base is not None:
        _unzigzag(out, space.array("spare", count, width))
        np.add(out, base, out=out)


def _shift_left(words: Words, bits: int, out: Words) -> Words:
    # NumPy multiplies 16-bit words twice as fast as it shifts them left.
    return np.multiply(words, 1 << bits, out=out, dtype=out.dtype)


def _rotate(words: Words, bits: int, spare: Words, out: Words) -> None:
    """Rotate 16-bit words left. By one, that leaves a float's exponent a byte of its own."""
    np.right_shift(words, 16 - bits, out=spare)
    np.bitwise_or(_shift_left(words, bits, out=out), spare, out=out)


def _zigzag(words: Words, spare: Words) -> None:
    """Map 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that a small change has only low bits."""
    signed = SIGNED[words.itemsize]
    np.right_shift(words.view(signed), 8 * words.itemsize - 1, out=spare.view(signed))
    np.bitwise_xor(np.add(words, words, out=words), spare, out=words)


def _unzigzag(words: Words, spare: Words) -> None:
    np.negative(np.bitwise_and(words, 1, out=spare), out=spare)
    np.bitwise_xor(np.right_shift(words, 1, out=words), spare, out=words)
