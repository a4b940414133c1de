"""Which words go into which chunk. This follows from the index alone, so it is never stored."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fedcore.codec.header import Entry

CHUNK_BYTES = 2**20
# Smaller tensors share chunks, since a chunk costs tens of bytes and of microseconds.
POOLED_BYTES = 2**16
_STEP_WORDS = 64


class Piece(NamedTuple):
    """A range of the words of one tensor, in row-major order."""

    position: int
    start: int
    stop: int


class Chunk(NamedTuple):
    """Words of one width, coded and checked together."""

    number: int
    width: int
    rotated: bool
    differenced: bool
    words: int
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return self.words * self.width

    def spans(self) -> Iterator[tuple[Piece, slice]]:
        """Each piece, with its place among the chunk's words."""
        start = 0
        for piece in self.pieces:
            stop = start + piece.stop - piece.start
            yield piece, slice(start, stop)
            start = stop


def chunks_of(entries: list[Entry]) -> Iterator[Chunk]:
    """The chunks in stored order. Lazy, since an index may claim more than exists."""
    numbers = itertools.count()
    pools: dict[tuple[int, bool, bool], list[Piece]] = {}
    filled: dict[tuple[int, bool, bool], int] = {}
    for position, entry in enumerate(entries):
        kind, nbytes = entry.kind, entry.nbytes
        if entry.tied_to is not None or not nbytes:
            continue
        key = kind.width, kind.floating and not entry.differenced, entry.differenced
        words = nbytes // kind.width
        if nbytes >= POOLED_BYTES:
            # Equal parts keep threads in step, where a short last part would stall one.
            parts = -(-nbytes // CHUNK_BYTES)
            step = -(-words // (parts * _STEP_WORDS)) * _STEP_WORDS
            for start in range(0, words, step):
                stop = min(start + step, words)
                yield Chunk(next(numbers), *key, stop - start, [Piece(position, start, stop)])
            continue
        if (filled.get(key, 0) + words) * kind.width > CHUNK_BYTES:
            yield Chunk(next(numbers), *key, filled.pop(key), pools.pop(key))
        pools.setdefault(key, []).append(Piece(position, 0, words))
        filled[key] = filled.get(key, 0) + words
    for key, pieces in pools.items():
        yield Chunk(next(numbers), *key, filled[key], pieces)


def stored_bytes(entries: list[Entry]) -> int:
    """The raw size of what the chunks hold."""
    return sum(entry.nbytes for entry in entries if entry.tied_to is None)
