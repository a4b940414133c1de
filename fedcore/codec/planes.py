"""Words to byte planes and back, in NumPy. Plane 0 holds the lowest byte of every word."""

from collections.abc import Sequence

import numpy as np

from fedcore.codec.dtypes import SIGNED, UNSIGNED, Bytes, Words
from fedcore.codec.layout import Chunk


class Splitter:
    """One thread's scratch space. What it returns is valid until its next call."""

    def __init__(self, nbytes: int) -> None:
        self._scratch = np.empty((3, -(-nbytes // 64) * 64), np.uint8)

    def _rows(self, chunk: Chunk) -> Words:
        return self._scratch[:, : chunk.nbytes].view(UNSIGNED[chunk.width])

    def split(self, chunk: Chunk, words: Words, base: Words | None) -> Bytes:
        first, second, third = self._rows(chunk)
        top = 8 * chunk.width - 1
        if base is not None:
            # Zigzag: small differences of either sign become small numbers.
            signed = SIGNED[chunk.width]
            np.subtract(words, base, out=first)
            np.right_shift(first.view(signed), top, out=second.view(signed))
            np.add(first, first, out=first)
            words = np.bitwise_xor(first, second, out=first)
        elif chunk.floating:
            # Rotating the sign to the bottom leaves the exponent a byte of its own.
            np.right_shift(words, top, out=second)
            np.add(words, words, out=first)
            words = np.bitwise_or(first, second, out=first)
        planes = third.view(np.uint8).reshape(chunk.width, -1)
        for number, plane in enumerate(planes):
            if number:
                words = np.right_shift(words, 8, out=first)
            np.copyto(plane, words, casting="unsafe")
        return planes

    def merge(self, chunk: Chunk, planes: Sequence[Bytes], base: Words | None, out: Words) -> None:
        first, second, _ = self._rows(chunk)
        np.copyto(first, planes[-1])
        for plane in planes[-2::-1]:
            np.left_shift(first, 8, out=first)
            np.copyto(second, plane)
            np.bitwise_or(first, second, out=first)
        if base is not None:
            np.bitwise_and(first, 1, out=second)
            np.negative(second, out=second)
            np.right_shift(first, 1, out=first)
            np.bitwise_xor(first, second, out=first)
            np.add(first, base, out=out)
        elif chunk.floating:
            np.left_shift(first, 8 * chunk.width - 1, out=second)
            np.right_shift(first, 1, out=first)
            np.bitwise_or(first, second, out=out)
        else:
            np.copyto(out, first)
