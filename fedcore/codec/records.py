"""One chunk as stored: its planes' lengths, its base's digest, a checksum, and the planes."""

import struct
import threading
from typing import NamedTuple

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from fedcore.codec.dtypes import Bytes, Words
from fedcore.codec.header import CHECKSUM, Header, damaged
from fedcore.codec.layout import Chunk
from fedcore.codec.streams import Source
from fedcore.errors import CodecError

_FIELDS = {
    (width, differenced): struct.Struct(f"<{width}I{'Q' * differenced}")
    for width in (1, 2, 4, 8)
    for differenced in (False, True)
}
MAX_OVERHEAD = _FIELDS[8, True].size + CHECKSUM.size
MIN_OVERHEAD = _FIELDS[1, False].size + CHECKSUM.size

_SHORTEST_COMPRESSED = 64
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


class _Zstd(threading.local):
    """Contexts are costly to make and not safe to share."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


def pack(
    header: Header, number: int, chunk: Chunk, planes: Bytes, base: Words | None
) -> list[memoryview]:
    """The parts of a record. Raw planes are views of `planes`."""
    stored = [_shrink(plane) for plane in planes]
    digest = [] if base is None else [xxh3_64_intdigest(base.data)]
    fields = _FIELDS[chunk.width, chunk.differenced].pack(*map(len, stored), *digest)
    checksum = _checksum(header, number, [memoryview(fields), *stored])
    return [memoryview(fields + CHECKSUM.pack(checksum)), *stored]


def _shrink(plane: Bytes) -> memoryview:
    if len(plane) >= _SHORTEST_COMPRESSED:
        frame = _zstd.compressor.compress(plane.data)
        if len(frame) < len(plane):
            return memoryview(frame)
    return plane.data


def _checksum(header: Header, number: int, parts: list[memoryview]) -> int:
    # Chained through the seed, so that a chunk is valid only at its place under its index.
    checksum = (header.checksum + number) % 2**64
    for part in parts:
        checksum = xxh3_64_intdigest(part, checksum)
    return checksum


class Record(NamedTuple):
    """A chunk as it was read, not yet checked."""

    number: int
    chunk: Chunk
    head: memoryview
    body: memoryview

    def planes(self, header: Header) -> list[Bytes]:
        stored, start = [], 0
        for length in _lengths(self.chunk, self.head):
            stored.append(self.body[start : start + length])
            start += length
        fields, checksum = self.head[: -CHECKSUM.size], self.head[-CHECKSUM.size :]
        if CHECKSUM.unpack(checksum) != (_checksum(header, self.number, [fields, *stored]),):
            raise damaged(f"chunk {self.number} fails its checksum")
        return [np.frombuffer(self._expand(plane), np.uint8) for plane in stored]

    def check_base(self, header: Header, base: Words) -> None:
        if _FIELDS[self.chunk.width, True].unpack_from(self.head)[-1] != xxh3_64_intdigest(
            base.data
        ):
            name = header.entries[self.chunk.pieces[0].position].name
            others = " or a small tensor after it" if len(self.chunk.pieces) > 1 else ""
            raise CodecError(
                f"These tensors were encoded against another base: it differs in {name!r:.80}"
                f"{others}. Pass the base that they were encoded with."
            )

    def _expand(self, plane: memoryview) -> bytes | memoryview:
        if len(plane) == self.chunk.words:
            return plane
        try:
            # zstandard allocates what a frame claims, and holds the frame to that claim.
            if zstandard.frame_content_size(plane) != self.chunk.words:
                raise damaged(f"a plane of chunk {self.number} claims the wrong size")
            return _zstd.decompressor.decompress(plane, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise damaged(f"a plane of chunk {self.number} is not valid ({error})") from None


def next_record(source: Source, number: int, chunk: Chunk, *, wanted: bool) -> Record | None:
    """Read one record, or pass over it if it is not wanted."""
    head = source.take(_FIELDS[chunk.width, chunk.differenced].size + CHECKSUM.size)
    lengths = _lengths(chunk, head)
    if min(lengths) < 1 or max(lengths) > chunk.words:
        raise damaged(f"a plane of chunk {number} claims an impossible length")
    if wanted:
        return Record(number, chunk, head, source.take(sum(lengths)))
    source.skip(sum(lengths))
    return None


def _lengths(chunk: Chunk, head: memoryview) -> tuple[int, ...]:
    return _FIELDS[chunk.width, False].unpack_from(head)
