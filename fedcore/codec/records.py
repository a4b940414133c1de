"""One chunk as stored: its planes' lengths, its base's digest, a checksum, and the planes."""

import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from fedcore.codec import entropy
from fedcore.codec.dtypes import Bytes, Words
from fedcore.codec.header import CHECKSUM, Header, damaged
from fedcore.codec.layout import Chunk
from fedcore.codec.streams import Source
from fedcore.codec.workspace import Workspace
from fedcore.errors import CodecError

_FIELDS = {
    (width, differenced): struct.Struct(f"<{width}I{'Q' * differenced}")
    for width in (1, 2, 4, 8)
    for differenced in (False, True)
}
MAX_OVERHEAD = _FIELDS[8, True].size + CHECKSUM.size


def pack(
    header: Header, chunk: Chunk, planes: Bytes, base: Words | None, space: Workspace
) -> list[memoryview]:
    """The parts of a record. Raw planes are views of `planes`."""
    stored = [entropy.shrink(plane, space) for plane in planes]
    digest = [] if base is None else [xxh3_64_intdigest(base.data)]
    fields = _FIELDS[chunk.width, chunk.differenced].pack(*map(len, stored), *digest)
    return [memoryview(fields + _checksum(header, chunk, [memoryview(fields), *stored])), *stored]


class Record(NamedTuple):
    """A chunk as it was read, not yet checked."""

    header: Header
    chunk: Chunk
    head: memoryview
    body: memoryview

    def planes(self, room: Bytes, space: Workspace) -> list[Bytes]:
        """Check the record and expand it. Some planes are put in their row of `room`."""
        stored, start = [], 0
        for length in _lengths(self.chunk, self.head):
            stored.append(self.body[start : start + length])
            start += length
        fields, checksum = self.head[: -CHECKSUM.size], self.head[-CHECKSUM.size :]
        if checksum != _checksum(self.header, self.chunk, [fields, *stored]):
            raise damaged(f"chunk {self.chunk.number} fails its checksum")
        return [entropy.expand(plane, row, space) for plane, row in zip(stored, room, strict=True)]

    def check_base(self, base: Words) -> None:
        *_, digest = _FIELDS[self.chunk.width, True].unpack_from(self.head)
        if digest != xxh3_64_intdigest(base.data):
            name = self.header.entries[self.chunk.pieces[0].position].name
            others = " or a small tensor after it" if len(self.chunk.pieces) > 1 else ""
            raise CodecError(
                f"These tensors were encoded against another base: it differs in {name!r:.80}"
                f"{others}. Pass the base that they were encoded with."
            )


def read_record(source: Source, header: Header, chunk: Chunk) -> Record:
    head, size = _read_head(source, chunk)
    return Record(header, chunk, head, source.take(size))


def skip_record(source: Source, chunk: Chunk) -> None:
    source.skip(_read_head(source, chunk)[1])


def _read_head(source: Source, chunk: Chunk) -> tuple[memoryview, int]:
    head = source.take(_FIELDS[chunk.width, chunk.differenced].size + CHECKSUM.size)
    lengths = _lengths(chunk, head)
    if min(lengths) < 1 or max(lengths) > chunk.words:
        raise damaged(f"a plane of chunk {chunk.number} claims an impossible length")
    return head, sum(lengths)


def _lengths(chunk: Chunk, head: memoryview) -> tuple[int, ...]:
    return _FIELDS[chunk.width, False].unpack_from(head)


def _checksum(header: Header, chunk: Chunk, parts: list[memoryview]) -> bytes:
    # Chained through the seed, so that a chunk is valid only at its place under its index.
    checksum = (header.checksum + chunk.number) % 2**64
    for part in parts:
        checksum = xxh3_64_intdigest(part, checksum)
    return CHECKSUM.pack(checksum)
