"""The start of a message: its version, and an index of its tensors under a checksum."""

import math
import struct
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from fedcore.codec.dtypes import BY_NAME, WordType
from fedcore.codec.streams import ByteSource
from fedcore.errors import CodecError, NewerFormat

VERSION = 1
MAX_TENSORS = 2**17
MAX_INDEX_BYTES = 2**24
MAX_DIMENSIONS = 64

_MAGIC = b"\x89FCT"
# Magic, version, index length, and a check of those that every later version keeps, so that a
# damaged version byte is told from a newer one.
_PREAMBLE = struct.Struct("<4sBI")
_CHECK = struct.Struct("<I")
CHECKSUM = struct.Struct("<Q")

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """One tensor of the index."""

    raw_name: bytes  # not `str`, since msgpack refuses the lone surrogates that Python allows
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    differenced: bool
    tied_to: _Count | None

    @property
    def name(self) -> str:
        return self.raw_name.decode(errors="surrogatepass")

    @property
    def kind(self) -> WordType:
        return BY_NAME[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BY_NAME[self.dtype].dtype.itemsize


class Header(msgspec.Struct, frozen=True):
    """An index, and its checksum, which seeds those of the chunks and so binds them to it."""

    entries: list[Entry]
    checksum: int


_INDEX = msgspec.msgpack.Decoder(Annotated[list[Entry], msgspec.Meta(max_length=MAX_TENSORS)])


def pack_header(entries: list[Entry]) -> tuple[Header, bytes]:
    index = msgspec.msgpack.encode(entries)
    if len(entries) > MAX_TENSORS or len(index) > MAX_INDEX_BYTES:
        raise CodecError(
            f"One message holds at most {MAX_TENSORS:,} tensors with an index of "
            f"{MAX_INDEX_BYTES:,} bytes, not {len(entries):,} with {len(index):,}. Split it up."
        )
    preamble = _PREAMBLE.pack(_MAGIC, VERSION, len(index))
    checksum = xxh3_64_intdigest(index)
    packed = preamble + _check(preamble) + index + CHECKSUM.pack(checksum)
    return Header(entries, checksum), packed


def read_header(source: ByteSource) -> Header:
    start = source.take(_PREAMBLE.size + _CHECK.size)
    magic, version, length = _PREAMBLE.unpack_from(start)
    if magic != _MAGIC:
        raise CodecError("These bytes are not fedcore tensors. Make them with fedcore.codec.")
    if start[_PREAMBLE.size :] != _check(start[: _PREAMBLE.size]):
        raise damaged("the preamble fails its checksum")
    if version > VERSION:
        raise NewerFormat(
            f"These tensors have format {version}, and this fedcore reads up to {VERSION}. "
            "Upgrade fedcore."
        )
    if version < 1 or length > MAX_INDEX_BYTES:
        raise damaged(f"the preamble claims format {version} and an index of {length:,} bytes")
    rest = source.take(length + CHECKSUM.size)
    (checksum,) = CHECKSUM.unpack(rest[length:])
    if checksum != xxh3_64_intdigest(rest[:length]):
        raise damaged("the index fails its checksum")
    try:
        entries = _INDEX.decode(rest[:length])
        names = {entry.name for entry in entries}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(f"the index cannot be parsed ({error})") from None
    if len(names) < len(entries):
        raise damaged("the index names a tensor twice")
    for position in range(len(entries)):
        _validate(entries, position)
    return Header(entries, checksum)


def damaged(cause: str) -> CodecError:
    return CodecError(f"The encoded tensors are damaged: {cause}. Fetch or write them again.")


def _check(preamble: bytes | memoryview) -> bytes:
    return _CHECK.pack(xxh3_64_intdigest(preamble) & 0xFFFFFFFF)


def _validate(entries: list[Entry], position: int) -> None:
    entry = entries[position]
    if entry.dtype not in BY_NAME:
        raise CodecError(
            f"Tensor {entry.name!r:.80} has dtype {entry.dtype!r:.40}, which this torch lacks. "
            "Upgrade torch."
        )
    # Even an empty tensor has strides, and they must fit torch's 64 bits.
    if math.prod(filter(None, entry.shape)) >= 2**58:
        raise damaged(f"tensor {entry.name!r:.80} claims an impossible shape")
    if entry.tied_to is not None:
        first = entries[min(entry.tied_to, position)]
        if first.tied_to is not None or (first.dtype, first.shape) != (entry.dtype, entry.shape):
            raise damaged(f"tensor {entry.name!r:.80} is tied to no earlier tensor like it")
