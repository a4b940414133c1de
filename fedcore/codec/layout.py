"""Which words go into which chunk. This follows from the index alone, so it is never stored."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fedcore.codec.header import Entry

CHUNK_BYTES = 2 * 2**20
# Tensors under half a chunk share chunks, since the Python around each one holds the GIL. The
# smallest share only with each other: biases and norms are on another scale than matrices.
_POOLED_BYTES = CHUNK_BYTES // 2
SMALL_BYTES = 2**16
_STEP_WORDS = 64

_Coding = tuple[int, bool, bool]  # width, rotated, differenced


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
    pools: dict[tuple[_Coding, bool], list[Piece]] = {}
    filled: dict[tuple[_Coding, bool], int] = {}
    for position, entry in enumerate(entries):
        kind, nbytes = entry.kind, entry.nbytes
        if entry.tied_to is not None or not nbytes:
            continue
        coding = kind.width, kind.floating and not entry.differenced, entry.differenced
        words = nbytes // kind.width
        if nbytes >= _POOLED_BYTES:
            # Equal parts keep threads evenly busy.
            parts = -(-nbytes // CHUNK_BYTES)
            step = -(-words // (parts * _STEP_WORDS)) * _STEP_WORDS
            for start in range(0, words, step):
                stop = min(start + step, words)
                yield Chunk(next(numbers), *coding, stop - start, [Piece(position, start, stop)])
            continue
        pool = coding, nbytes < SMALL_BYTES
        if (filled.get(pool, 0) + words) * kind.width > CHUNK_BYTES:
            yield Chunk(next(numbers), *coding, filled.pop(pool), pools.pop(pool))
        pools.setdefault(pool, []).append(Piece(position, 0, words))
        filled[pool] = filled.get(pool, 0) + words
    for pool, pieces in pools.items():
        yield Chunk(next(numbers), *pool[0], filled[pool], pieces)


def stored_bytes(entries: list[Entry]) -> int:
    """The raw size of what the chunks hold."""
    return sum(entry.nbytes for entry in entries if entry.tied_to is None)
