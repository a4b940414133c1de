"""Weights from the device to the host's memory, to bytes, and to a durable file."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from tempfile import TemporaryFile
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from bench.codec import formats, timing
from bench.codec.timing import Tensors
from bench.codec.workloads import Workload
from bench.gpu import goals
from bench.machine import RESULTS
from fedcore import codec
from fedcore.codec import records

_MATRIX = (1000, 1000)
_MATRIX_MEGABYTES = 4


def compare(device: torch.device, megabytes: int, repeats: int) -> None:
    workload = Workload(_weights(device, megabytes))
    tensors, fastest = workload.tensors, partial(_fastest, device, workload.nbytes, repeats)
    pinned = [torch.empty_like(t, device="cpu", pin_memory=True) for t in tensors.values()]

    def pinned_copy() -> None:
        for target, tensor in zip(pinned, tensors.values(), strict=True):
            target.copy_(tensor, non_blocking=True)

    copies = {
        "a pinned copy": pinned_copy,
        "the codec, without compressing": lambda: _encode_without_compressing(tensors),
        ".cpu()": lambda: _on_cpu(tensors),
    }
    ceiling, ours, _ = fastest("To the host's memory", copies)
    goals.TO_HOST.report(ours / ceiling)

    codecs = {
        "fedcore": formats.fedcore(workload, None, device),
        ".cpu() and torch.save": formats.torch_save(device),
        "safetensors": formats.safetensors_bytes(device),
    }
    timing.show("To bytes and back", workload, timing.measure(codecs, workload, repeats))

    writers: dict[str, Callable[[Any], object]] = {
        "fedcore": lambda file: codec.write(file, tensors),
        ".cpu() and torch.save": lambda file: torch.save(_on_cpu(tensors), file),
        "safetensors": lambda file: file.write(safetensors.torch.save(tensors)),
    }
    files = {name: partial(_write_durably, write) for name, write in writers.items()}
    ours, saved, _ = fastest(f"To a file in {RESULTS}, with fsync", files)
    goals.CHECKPOINT.report(ours / saved)


def _weights(device: torch.device, megabytes: int) -> Tensors:
    """Normal draws in float32. `python -m bench codec --device cuda` has real weights."""
    generator = torch.Generator(device).manual_seed(0)
    return {
        str(number): torch.randn(_MATRIX, generator=generator, device=device).mul_(0.02)
        for number in range(max(1, megabytes // _MATRIX_MEGABYTES))
    }


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _encode_without_compressing(tensors: Tensors) -> None:
    """All of `write` up to where each chunk's planes lie in the host's memory."""
    with mock.patch.object(records, "pack", lambda *_: []), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        codec.write(nowhere, tensors, threads=1)


def _write_durably(write: Callable[[Any], object]) -> None:
    RESULTS.mkdir(exist_ok=True)  # The folder for temporary files may be in memory.
    with TemporaryFile(dir=RESULTS) as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def _fastest(
    device: torch.device,
    nbytes: int,
    repeats: int,
    title: str,
    ways: Mapping[str, Callable[[], object]],
) -> list[float]:
    """Print and return each way's best rate in MB/s. They take turns, after one to warm up."""
    synchronize = torch.get_device_module(device).synchronize
    rates = dict.fromkeys(ways, 0.0)
    for repeat in range(repeats + 1):
        for name, way in ways.items():
            synchronize(device)
            start = time.perf_counter()
            way()
            synchronize(device)
            if repeat:
                rates[name] = max(rates[name], nbytes / 1e6 / (time.perf_counter() - start))
    print(f"\n{title}, {nbytes / 1e6:.0f} MB (MB/s)")
    for name, rate in rates.items():
        print(f"  {name:32}{rate:8,.0f}", flush=True)
    return list(rates.values())
