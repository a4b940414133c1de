"""Planes made and merged on an accelerator, a bucket of chunks at a time.

All device work runs on a side stream, through two pinned buffers that take turns: while the host
codes one bucket, the device works on another. The base's bytes are copied to the host too, for
their digest. Only torch's device-neutral modules are used, so the same code runs on a CPU.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcore.codec import device_planes, parallel
from fedcore.codec.dtypes import TORCH_WORD, UNSIGNED, Bytes, Words
from fedcore.codec.layout import Chunk
from fedcore.codec.records import ChunkRecord
from fedcore.codec.words import as_words, blocks
from fedcore.codec.workspace import Workspace

BUCKET_BYTES = 32 * 2**20


class _Bucket(NamedTuple):
    """Neighbouring chunks that are coded alike, as one long chunk."""

    whole: Chunk
    chunks: list[Chunk]

    def spans(self) -> Iterator[slice]:
        stops = itertools.accumulate((chunk.words for chunk in self.chunks), initial=0)
        return itertools.starmap(slice, itertools.pairwise(stops))


def _buckets(chunks: Iterable[Chunk]) -> Iterator[_Bucket]:
    for _, alike in itertools.groupby(chunks, lambda c: (c.width, c.rotated, c.differenced)):
        held: list[Chunk] = []
        for chunk in alike:
            if held and sum(c.nbytes for c in held) + chunk.nbytes > BUCKET_BYTES:
                yield _bucket(held)
                held = []
            held.append(chunk)
        yield _bucket(held)


def _bucket(chunks: list[Chunk]) -> _Bucket:
    pieces = [piece for chunk in chunks for piece in chunk.pieces]
    return _Bucket(chunks[0]._replace(words=sum(c.words for c in chunks), pieces=pieces), chunks)


class _Slot:
    """Pinned memory for one bucket's planes and base, and the event that guards it."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type != "cpu"
        self._buffers: dict[str, Tensor] = {}
        self.ready = torch.get_device_module(device).Event()

    def planes(self, whole: Chunk) -> Tensor:
        return self._bytes("planes", whole.nbytes).view(whole.width, whole.words)

    def base(self, whole: Chunk) -> Tensor:
        return self._bytes("base", whole.nbytes).view(TORCH_WORD[whole.width])

    def host_base(self, whole: Chunk) -> Words:
        return self.base(whole).numpy().view(UNSIGNED[whole.width])

    def _bytes(self, name: str, nbytes: int) -> Tensor:
        # torch caches pinned memory in powers of two, so later calls reuse these buffers too.
        if name not in self._buffers or len(self._buffers[name]) < nbytes:
            size = 1 << (nbytes - 1).bit_length()
            self._buffers[name] = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned
            )
        return self._buffers[name][:nbytes]


class _Lane:
    """A side stream that starts after the caller's queued work, and its two slots."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._caller = self._module.current_stream(device)
        self._stream = self._module.Stream(**({} if device.type == "cpu" else {"device": device}))
        self._slots = [_Slot(device), _Slot(device)]
        self.turns = itertools.cycle(self._slots)

    @contextmanager
    def queue(self, slot: _Slot) -> Iterator[None]:
        """Queue the block's work without waiting for it. `slot.ready` tells when it is done."""
        self._stream.wait_stream(self._caller)
        with self._module.stream(self._stream):
            try:
                yield
            finally:
                slot.ready.record(self._stream)

    def gather(self, whole: Chunk, words: Mapping[int, Tensor]) -> Tensor:
        parts = [
            part.reshape(-1).to(self._device)
            for position, start, stop in whole.pieces
            for part in blocks(words[position], start, stop)
        ]
        return torch.cat(parts)

    def drain(self) -> None:
        """Wait until the stream has let go of every tensor and buffer."""
        for slot in self._slots:
            slot.ready.synchronize()


def download(
    chunks: Iterable[Chunk],
    tensors: Mapping[int, Tensor],
    bases: Mapping[int, Tensor],
    device: torch.device,
    pack: Callable[[tuple[Chunk, Bytes, Words | None], Workspace], parallel.Finish],
    threads: int,
) -> None:
    """Call `pack` with each chunk's planes and base, as the host's own path would."""
    words, base_words, lane = _words(tensors), _words(bases), _Lane(device)

    def start(bucket: _Bucket, slot: _Slot) -> tuple[_Bucket, _Slot]:
        whole, base = bucket.whole, None
        with lane.queue(slot):
            if whole.differenced:
                base = lane.gather(whole, base_words)
                slot.base(whole).copy_(base, non_blocking=True)
            planes = device_planes.split(whole, lane.gather(whole, words), base)
            slot.planes(whole).copy_(planes, non_blocking=True)
        return bucket, slot

    try:
        started = map(start, _buckets(chunks), lane.turns)
        following = next(started, None)
        while following:
            (bucket, slot), following = following, next(started, None)
            slot.ready.synchronize()
            planes = slot.planes(bucket.whole).numpy()
            base = slot.host_base(bucket.whole) if bucket.whole.differenced else None
            jobs = [
                (chunk, planes[:, span], None if base is None else base[span])
                for chunk, span in zip(bucket.chunks, bucket.spans(), strict=True)
            ]
            parallel.run(jobs, pack, threads)
    finally:
        lane.drain()


def upload(
    records: Iterable[ChunkRecord],
    target: Callable[[int], Tensor | None],
    bases: Mapping[int, Tensor],
    device: torch.device,
    threads: int,
) -> None:
    """Decode records into the flat words that `target` gives for each wanted position."""
    base_words, lane = _words(bases), _Lane(device)
    waiting: dict[int, ChunkRecord] = {}

    def chunks() -> Iterator[Chunk]:
        for record in records:
            waiting[record.chunk.number] = record
            yield record.chunk

    try:
        for bucket, slot in zip(_buckets(chunks()), lane.turns, strict=False):
            whole, base = bucket.whole, None
            held = [waiting.pop(chunk.number) for chunk in bucket.chunks]
            slot.ready.synchronize()
            if whole.differenced:
                with lane.queue(slot):
                    base = lane.gather(whole, base_words)
                    slot.base(whole).copy_(base, non_blocking=True)
            room = slot.planes(whole).numpy()
            rooms = (room[:, span] for span in bucket.spans())
            parallel.run(zip(held, rooms, strict=True), _expand, threads)
            if whole.differenced:
                slot.ready.synchronize()
                for record, span in zip(held, bucket.spans(), strict=True):
                    record.check_base(slot.host_base(whole)[span])
            # Results are allocated on the caller's stream, where they will be used and freed.
            targets = [target(piece.position) for piece in whole.pieces]
            with lane.queue(slot):
                planes = slot.planes(whole).to(device, non_blocking=True)
                words = device_planes.merge(whole, planes, base)
                for flat, (piece, span) in zip(targets, whole.spans(), strict=True):
                    if flat is not None:
                        flat[piece.start : piece.stop] = words[span]
    finally:
        lane.drain()


def _expand(job: tuple[ChunkRecord, Bytes], space: Workspace) -> None:
    record, room = job
    for row, plane in zip(room, record.planes(room, space), strict=True):
        np.copyto(row, plane)


def _words(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {position: as_words(tensor) for position, tensor in tensors.items()}
