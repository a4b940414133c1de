"""Weights and sums as one run of bytes, between machines that have the same release.

A frame is the tensors' memory, then MessagePack that points into it, then that part's length.
Reading one copies nothing, which matters because one leader reads every worker's sums.
"""

import struct
from typing import Any

import torch
from msgspec import convert, msgpack
from torch import Tensor

from fedcore.executors.shared_memory import rounded_up
from fedcore.weights import TensorSpec, raw_bytes

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


def encode(message: Any) -> Tensor:
    pieces: list[tuple[int, memoryview]] = []
    end = 0

    def place(tensor: Tensor) -> tuple[TensorSpec, int]:
        nonlocal end
        start, end = end, rounded_up(end + tensor.nbytes, _ALIGNMENT)
        pieces.append((start, raw_bytes(tensor)))
        return TensorSpec.of(tensor), start

    tree = msgpack.encode(message, enc_hook=place)
    pieces.append((end, memoryview(tree + _LENGTH.pack(len(tree)))))
    frame = torch.zeros(end + len(tree) + _LENGTH.size, dtype=torch.uint8, device="cpu")
    memory = raw_bytes(frame)
    for start, data in pieces:
        memory[start : start + len(data)] = data
    return frame


def decode(frame: Tensor, kind: Any) -> Any:
    """The message's tensors are views of the frame."""

    def view(_: type, found: Any) -> Tensor:
        spec, start = convert(found, tuple[TensorSpec, int])
        size = spec.nbytes
        return frame[start : start + size].view(spec.torch_dtype).view(spec.shape)

    memory = raw_bytes(frame)
    (length,) = _LENGTH.unpack(memory[-_LENGTH.size :])
    return msgpack.decode(memory[-_LENGTH.size - length : -_LENGTH.size], type=kind, dec_hook=view)
