"""One chunk as stored: its planes' lengths, its base's digest, a checksum, and the planes."""

import struct
from itertools import accumulate, pairwise
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from fedcore.codec import entropy
from fedcore.codec.dtypes import Bytes, Words
from fedcore.codec.header import CHECKSUM, Header, damaged
from fedcore.codec.layout import Chunk
from fedcore.codec.streams import ByteSource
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
    stored = entropy.shrink(planes, space)
    lengths = [sum(map(len, parts)) for parts in stored]
    digest = [] if base is None else [xxh3_64_intdigest(base.data)]
    fields = _FIELDS[chunk.width, chunk.differenced].pack(*lengths, *digest)
    body = [part for parts in stored for part in parts]
    return [memoryview(fields + _checksum(header, chunk, [memoryview(fields), *body])), *body]


class ChunkRecord(NamedTuple):
    """A chunk as it was read, not yet checked."""

    header: Header
    chunk: Chunk
    head: memoryview
    body: memoryview

    def planes(self, room: Bytes, space: Workspace) -> list[Bytes]:
        """Check the record and expand it. Some planes are put in their row of `room`."""
        fields, checksum = self.head[: -CHECKSUM.size], self.head[-CHECKSUM.size :]
        if checksum != _checksum(self.header, self.chunk, [fields, self.body]):
            raise damaged(f"chunk {self.chunk.number} fails its checksum")
        bounds = pairwise(accumulate(_lengths(self.chunk, self.head), initial=0))
        return [
            entropy.expand(self.body[start:stop], row, space)
            for (start, stop), row in zip(bounds, room, strict=True)
        ]

    def check_base(self, base: Words) -> None:
        *_, digest = _FIELDS[self.chunk.width, True].unpack_from(self.head)
        if digest != xxh3_64_intdigest(base.data):
            name = self.header.entries[self.chunk.pieces[0].position].name
            others = " or a small tensor after it" if len(self.chunk.pieces) > 1 else ""
            raise CodecError(
                f"These tensors were encoded against another base: it differs in {name!r:.80}"
                f"{others}. Pass the base that they were encoded with."
            )


def read_record(source: ByteSource, header: Header, chunk: Chunk) -> ChunkRecord:
    head, size = _read_head(source, chunk)
    return ChunkRecord(header, chunk, head, source.take(size))


def skip_record(source: ByteSource, chunk: Chunk) -> None:
    source.skip(_read_head(source, chunk)[1])


def _read_head(source: ByteSource, chunk: Chunk) -> tuple[memoryview, int]:
    head = source.take(_FIELDS[chunk.width, chunk.differenced].size + CHECKSUM.size)
    lengths = _lengths(chunk, head)
    if min(lengths) < 1 or max(lengths) > chunk.words:
        raise damaged(f"a plane of chunk {chunk.number} claims an impossible length")
    return head, sum(lengths)


def _lengths(chunk: Chunk, head: memoryview) -> tuple[int, ...]:
    return _FIELDS[chunk.width, False].unpack_from(head)


def _checksum(header: Header, chunk: Chunk, parts: list[memoryview]) -> bytes:
    # With this seed, a chunk is valid only at its own place under its own index.
    checksum = xxh3_64(seed=(header.checksum + chunk.number) % 2**64)
    for part in parts:
        checksum.update(part)
    return CHECKSUM.pack(checksum.intdigest())
