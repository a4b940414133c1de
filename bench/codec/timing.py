"""Codecs take turns, so that a busy moment of the machine hits them alike. The best turn counts."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from torch import Tensor

from bench.codec.workloads import Workload, same_bits

Tensors = dict[str, Tensor]


class Codec(msgspec.Struct, frozen=True):
    """`prepare` and `finish` adapt a peer's input and output, and are not timed."""

    encode: Callable[[Any], list[Any]]
    decode: Callable[[list[Any]], Any]
    prepare: Callable[[Tensors], Any] = dict
    finish: Callable[[Any], Mapping[str, Tensor]] = dict


class Figures(msgspec.Struct, frozen=True):
    size: float  # as a share of raw
    encode: float  # MB of raw tensors a second
    decode: float


def measure(codecs: Mapping[str, Codec], workload: Workload, repeats: int) -> dict[str, Figures]:
    turns: dict[str, list[Figures]] = {name: [] for name in codecs}
    for repeat in range(repeats):
        for name, codec in codecs.items():
            # Twice in a row: a virtual machine may have taken back the memory that lay free, and
            # whichever codec touched it first would pay for that in every repeat.
            for verify in (False, repeat == 0):
                turns[name].append(_turn(name, codec, workload, verify=verify))
    return {
        name: Figures(own[0].size, max(f.encode for f in own), max(f.decode for f in own))
        for name, own in turns.items()
    }


def show(title: str, workload: Workload, figures: Mapping[str, Figures]) -> None:
    print(f"\n{f'{title}, {workload.nbytes / 1e6:.0f} MB':32}    size  encode  decode (MB/s)")
    for name, row in figures.items():
        print(f"  {name:30}{row.size:8.4f}{row.encode:8,.0f}{row.decode:8,.0f}", flush=True)


def _turn(name: str, codec: Codec, workload: Workload, *, verify: bool) -> Figures:
    given = codec.prepare(workload.tensors)
    start = time.perf_counter()
    parts = codec.encode(given)
    middle = time.perf_counter()
    decoded = codec.decode(parts)
    end = time.perf_counter()
    if verify and not same_bits(workload.tensors, codec.finish(decoded)):
        raise SystemExit(f"{name} did not give back the bits that it was given.")
    size = sum(memoryview(part).nbytes for part in parts)
    megabytes = workload.nbytes / 1e6
    return Figures(size / workload.nbytes, megabytes / (middle - start), megabytes / (end - middle))
