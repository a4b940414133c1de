"""Jobs' results as bytes, between processes that run the same release. Nothing is pickled."""

from typing import Any, TypeVar

import torch
from msgspec import msgpack
from torch import Tensor

from fedcore.weights import TensorSpec, raw_bytes

T = TypeVar("T")


def _from_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor):
        raise NotImplementedError(f"A {type(value).__name__} cannot be sent between processes.")
    spec = TensorSpec.of(value)
    return spec.shape, spec.dtype, raw_bytes(value)


def _to_tensor(kind: type, value: Any) -> Tensor:
    shape, dtype, data = value
    tensor = torch.empty(shape, dtype=TensorSpec((), dtype).torch_dtype)
    if data:
        raw_bytes(tensor)[:] = data
    return tensor


def encode(message: Any) -> bytes:
    """MessagePack, with tensors as their raw bytes."""
    return msgpack.encode(message, enc_hook=_from_tensor)


def decode(data: bytes | bytearray | memoryview, kind: type[T]) -> T:
    return msgpack.decode(data, type=kind, dec_hook=_to_tensor)
