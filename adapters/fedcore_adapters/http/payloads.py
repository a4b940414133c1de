"""The two large things that travel: sets of tensors, which are named by their content, and uploads.

An upload is the length of a report as four little-endian bytes, that `SiteReport` in MessagePack,
and then the update's tensors in the codec's format if there are any.
"""

import struct
from collections.abc import Mapping

import xxhash
from msgspec import MsgspecError, msgpack
from torch import Tensor

from fedcore import codec
from fedcore.errors import InvalidUpdate
from fedcore.weights import TensorSpec, Weights, raw_bytes
from fedcore_adapters.http.protocol import SiteReport
from fedcore_adapters.http.spool import Cursor, Spool

_LENGTH = struct.Struct("<I")


def name_of(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the tensors, by which a site knows that it already holds them."""
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(f"{name}\0{TensorSpec.of(tensors[name])}\0".encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


def merge_announced(announced: Mapping[int, Weights]) -> Weights:
    return {f"{place}/{n}": t for place, tensors in announced.items() for n, t in tensors.items()}


def split_announced(merged: Mapping[str, Tensor]) -> dict[int, Weights]:
    announced: dict[int, Weights] = {}
    for key, tensor in merged.items():
        place, _, name = key.partition("/")
        announced.setdefault(int(place), {})[name] = tensor
    return announced


def write_upload(
    spool: Spool, report: SiteReport, tensors: Weights | None = None, base: Weights | None = None
) -> Spool:
    packed = msgpack.encode(report)
    spool.write(_LENGTH.pack(len(packed)) + packed)
    if tensors is not None:
        codec.write(spool, tensors, base)
    return spool


def read_report(spool: Spool, limit: int) -> tuple[SiteReport, Cursor]:
    """An upload's report, and a cursor at the tensors that follow it."""
    cursor = Cursor(spool)
    try:
        (length,) = _LENGTH.unpack(cursor.read(_LENGTH.size))
        if length > limit:
            raise InvalidUpdate(f"its report has {length:,} bytes, over Limits.report={limit:,}")
        return msgpack.decode(cursor.read(length), type=SiteReport), cursor
    except (struct.error, MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidUpdate(f"its report is malformed: {error!s:.200}") from None
