"""Other codecs, on one thread. For an update they get the XOR with its base, as in ZipNN."""

import warnings
from collections.abc import Callable
from typing import Any

import blosc2
import torch
import zstandard
from torch import Tensor
from zipnn import ZipNN

from bench.codec.timing import Codec, Tensors
from bench.codec.workloads import Workload, copy, raw


def zipnn_by_tensor(workload: Workload) -> Codec:
    """As ZipNN's own safetensors script uses it. It rewrites its input, so it gets a copy."""
    codec = ZipNN(input_format="torch", threads=1)
    return _by_tensor(
        workload,
        lambda tensor: codec.compress(tensor) if tensor.is_floating_point() else _bytes(tensor),
        lambda part, like: codec.decompress(part) if like.is_floating_point() else _tensor(part),
    )


def zipnn_one_buffer(workload: Workload) -> Codec:
    """As ZipNN compresses a file. Joining the tensors and cutting them apart is not timed."""
    codec = ZipNN(input_format="torch", threads=1)
    dtype = max(workload.tensors.values(), key=lambda tensor: tensor.nbytes).dtype
    sizes = [tensor.nbytes for tensor in workload.tensors.values()]

    def join(tensors: Tensors) -> Tensor:
        return torch.cat([raw(tensors[name]) for name in workload.tensors]).view(dtype)

    base = join(workload.base) if workload.base else None
    return Codec(
        prepare=join,
        encode=lambda whole: [codec.compress(_xor(whole, base))],
        decode=lambda parts: _xor(codec.decompress(parts[0]), base),
        finish=lambda whole: dict(zip(workload.tensors, raw(whole).split(sizes), strict=True)),
    )


def blosc(workload: Workload) -> Codec:
    def compress(tensor: Tensor) -> Any:
        settings = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "filters": [blosc2.Filter.SHUFFLE]}
        return blosc2.compress2(
            raw(tensor).numpy(), typesize=tensor.itemsize, nthreads=1, **settings
        )

    return _by_tensor(
        workload, compress, lambda part, _: _tensor(blosc2.decompress2(part, nthreads=1))
    )


def zstd(workload: Workload) -> Codec:
    compressor, decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
    return _by_tensor(
        workload,
        lambda tensor: compressor.compress(raw(tensor).numpy().data),
        lambda part, _: _tensor(decompressor.decompress(part)),
    )


def _by_tensor(
    workload: Workload,
    compress: Callable[[Tensor], Any],
    decompress: Callable[[Any, Tensor], Tensor],
) -> Codec:
    base = workload.base or {}
    return Codec(
        prepare=copy,
        encode=lambda tensors: [compress(_xor(t, base.get(name))) for name, t in tensors.items()],
        decode=lambda parts: {
            name: _xor(decompress(part, like), base.get(name))
            for (name, like), part in zip(workload.tensors.items(), parts, strict=True)
        },
    )


def _xor(tensor: Tensor, base: Tensor | None) -> Tensor:
    if base is not None:
        raw(tensor).bitwise_xor_(raw(base))
    return tensor


def _bytes(tensor: Tensor) -> bytes:
    return raw(tensor).numpy().tobytes()


def _tensor(data: bytes) -> Tensor:
    # A copy would be safer, but would slow the peer. Nothing else holds these bytes.
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(data, dtype=torch.uint8)
