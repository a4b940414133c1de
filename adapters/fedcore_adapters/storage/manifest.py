"""The remote copy's format, format 1: blobs named by their digests, and heads that list them.

`fedcore-blobs/` holds pieces of files (up to 32 MiB), client states, assets and stretches of the
log, each named by its XXH3-128 digest. `fedcore-heads/` holds the list of one moment's blobs, named
by that moment's `seq`: the bytes `FCMIRROR`, the format byte, a `Head` as MessagePack compressed
with zstd, and the digest of all that.

A head is written after all its blobs, and the old head and its blobs are deleted after that. So a
write that was cut short leaves either a blob that no head lists or a head that fails its check, and
neither is ever used.
"""

import xxhash
import zstandard
from msgspec import Struct, msgpack

from fedcore.errors import NewerFormat

BLOBS = "fedcore-blobs"
HEADS = "fedcore-heads"
CHUNK = 32 << 20

_MAGIC = b"FCMIRROR"
_FORMAT = 1

digest_of = xxhash.xxh3_128_hexdigest


class Segment(Struct, frozen=True, array_like=True):
    """The log's rows with a `seq` above `after`, up to `through`."""

    after: int
    through: int
    blob: str


class File(Struct, frozen=True, array_like=True):
    path: str
    role: str
    round: int
    bytes: int
    digest: str
    blobs: list[str]


class Head(Struct, frozen=True):
    run: str
    seq: int
    last_event: str
    """The digest of the event at `seq`, which tells a log that goes on from here from a fork."""
    segments: list[Segment]
    voided: list[int]
    files: list[File]
    client_states: list[tuple[str | int, int, int, str]]
    """Client, round, part and blob."""
    assets: list[tuple[str, str]]

    @property
    def name(self) -> str:
        return f"{self.seq:020}"

    def blobs(self) -> set[str]:
        of_files = {blob for file in self.files for blob in file.blobs}
        of_rows = {row[-1] for row in self.client_states} | {blob for _, blob in self.assets}
        return of_files | of_rows | {segment.blob for segment in self.segments}


def encode(head: Head) -> bytes:
    data = _MAGIC + bytes([_FORMAT]) + zstandard.compress(msgpack.encode(head))
    return data + xxhash.xxh3_128_digest(data)


def decode(data: bytes | None) -> Head | None:
    """None if it is not whole."""
    if not data or not data.startswith(_MAGIC) or xxhash.xxh3_128_digest(data[:-16]) != data[-16:]:
        return None
    if (version := data[len(_MAGIC)]) > _FORMAT:
        raise NewerFormat(f"The remote copy has format {version}. Upgrade fedcore to resume it.")
    return msgpack.decode(zstandard.decompress(data[len(_MAGIC) + 1 : -16]), type=Head)
