"""Jobs and results as bytes, between processes that run the same release. Nothing is pickled.

A message is its tensors' memory, then MessagePack that points into it, then that part's length.
"""

import struct
from collections.abc import Hashable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from msgspec import convert, msgpack
from torch import Tensor

from fedcore.weights import ALIGNMENT, TensorSpec, raw_bytes

__all__ = ["as_tensor", "decode", "encode"]

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")


def encode(message: Any) -> bytes:
    """Return a job, a result or another struct as bytes."""
    return b"".join(_pieces(message))


def as_tensor(message: Any) -> Tensor:
    """Return the bytes of `encode` as a tensor, for a transport that carries tensors."""
    return torch.frombuffer(bytearray().join(_pieces(message)), dtype=torch.uint8)


def decode(data: bytes | bytearray | memoryview | Tensor, kind: type[T]) -> T:
    """Read a message of this `kind`. Its tensors are views of `data` if that is a tensor, and
    otherwise views of one copy.
    """
    memory = raw_bytes(data) if isinstance(data, Tensor) else memoryview(data)
    end = len(memory) - _LENGTH.size
    start = end - _LENGTH.unpack(memory[end:])[0]
    if not start:
        plain: T = _plain_decoder(cast(Hashable, kind)).decode(memory[:end])
        return plain

    def view(_: type, found: Any) -> Tensor:
        nonlocal data
        if not isinstance(data, Tensor):
            data = torch.empty(len(memory), dtype=torch.uint8, device="cpu")
            raw_bytes(data)[:] = memory
        spec, offset = convert(found, tuple[TensorSpec, int])
        return data[offset : offset + spec.nbytes].view(spec.torch_dtype).view(spec.shape)

    return msgpack.decode(memory[start:end], type=kind, dec_hook=view)


@cache
def _plain_decoder(kind: Any) -> msgpack.Decoder[Any]:
    """For a message without tensors' memory. Making a decoder takes longer than using it."""
    return msgpack.Decoder(kind, dec_hook=lambda _, found: convert(found[0], TensorSpec).zeros())


def _pieces(message: Any) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = []
    size = 0

    def place(value: Any) -> tuple[TensorSpec, int]:
        nonlocal size
        if not isinstance(value, Tensor):
            raise NotImplementedError(f"A {type(value).__name__} cannot be sent between processes.")
        pieces.extend((raw_bytes(value), padding := bytes(-value.nbytes % ALIGNMENT)))
        offset, size = size, size + value.nbytes + len(padding)
        return TensorSpec.of(value), offset

    tree = msgpack.encode(message, enc_hook=place)
    return [*pieces, tree, _LENGTH.pack(len(tree))]
