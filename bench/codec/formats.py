"""fedcore's codec and the two usual file formats, from and to tensors on a device."""

import io

import safetensors.torch
import torch

from bench.codec.timing import Codec, Tensors
from bench.codec.workloads import Workload
from fedcore import codec

CPU = torch.device("cpu")


def fedcore(workload: Workload, threads: int | None, device: torch.device = CPU) -> Codec:
    base = workload.base
    return Codec(
        encode=lambda tensors: [codec.encode(tensors, base, threads=threads)],
        decode=lambda parts: codec.decode(parts[0], base, threads=threads, device=device),
    )


def safetensors_bytes(device: torch.device = CPU) -> Codec:
    return Codec(
        encode=lambda tensors: [safetensors.torch.save(tensors)],
        decode=lambda parts: _move(safetensors.torch.load(parts[0]), device),
    )


def torch_save(device: torch.device = CPU) -> Codec:
    def save(tensors: Tensors) -> list[bytes]:
        file = io.BytesIO()
        torch.save(_move(tensors, CPU), file)
        return [file.getvalue()]

    def load(parts: list[bytes]) -> Tensors:
        return _move(torch.load(io.BytesIO(parts[0]), weights_only=True), device)

    return Codec(encode=save, decode=load)


def _move(tensors: Tensors, device: torch.device) -> Tensors:
    """These copies block until they are done, so the clock covers them."""
    return {name: tensor.to(device) for name, tensor in tensors.items()}
