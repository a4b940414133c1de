"""Bytes to named tensors. Nothing that is read is trusted.

`python -m bench fuzz` fuzzes this with atheris, with the checksums made to pass.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fedcore.codec import device as pipeline
from fedcore.codec import parallel, planes
from fedcore.codec.dtypes import Words
from fedcore.codec.header import Entry, Header, damaged, read_header
from fedcore.codec.layout import chunks_of
from fedcore.codec.records import ChunkRecord, read_record, skip_record
from fedcore.codec.streams import ByteSource, FileSource, MemorySource, Readable
from fedcore.codec.targets import Targets
from fedcore.codec.words import HostWords, counterpart, flat_words
from fedcore.codec.workspace import Workspace
from fedcore.errors import CodecError
from fedcore.weights import devices

MAX_BYTES = 4 * 2**30
"""The default limit on the size of decoded tensors: 4 GiB."""

_CPU = torch.device("cpu")


def decode(
    data: bytes | bytearray | memoryview,
    base: Mapping[str, Tensor] | None = None,
    *,
    names: Iterable[str] | None = None,
    device: torch.device | str = "cpu",
    threads: int | None = None,
    max_bytes: int | None = MAX_BYTES,
) -> dict[str, Tensor]:
    """Decode the tensors that `encode` was given, in their order.

    They are contiguous, writable, aligned to 64 bytes and without `requires_grad`. Names that were
    the same view come back as one tensor, while views that only overlapped come back apart. A
    tensor of 64 KiB or more cannot grow by `resize_`. Those under 8 MiB may share blocks of up to
    32 MiB, so clone one if you keep it long after the others.

    The bytes need not be trusted. The size limit is checked against the index before anything is
    allocated, a tensor is allocated only when its first chunk has arrived, and a zstd frame may
    only yield the size that the index implies. The checksums find accidents, and do not prove who
    wrote a message.

    Args:
        data: One whole message.
        base: What `encode` was given as its base. A difference of one bit is detected.
        names: Decode only these tensors. Chunks that hold none of them are not checked. A message
            with differences still needs its whole base.
        device: Where the tensors go.
        threads: As for `encode`.
        max_bytes: The most that the tensors may take, with tied names counted each. None lifts the
            limit.

    Raises:
        CodecError: The bytes are truncated, changed or too large, or the base is another.
        NewerFormat: A later release wrote them.
    """
    source = MemorySource(data)
    reader = _Reader(read_header(source), base, names, max_bytes)
    # Records are only views here, so a short message fails before any tensor is allocated.
    records = list(reader.records(source))
    if source.remaining:
        raise damaged(f"{source.remaining:,} bytes follow their end")
    return reader.tensors(records, _available(device), threads)


def read(
    file: Readable,
    base: Mapping[str, Tensor] | None = None,
    *,
    names: Iterable[str] | None = None,
    device: torch.device | str = "cpu",
    threads: int | None = None,
    max_bytes: int | None = MAX_BYTES,
) -> dict[str, Tensor]:
    """Decode one message from a binary file, as `decode` does, a few chunks at a time.

    The file need not be seekable, and is left just after the message.
    """
    source = FileSource(file)
    reader = _Reader(read_header(source), base, names, max_bytes)
    return reader.tensors(reader.records(source), _available(device), threads)


class _Reader:
    def __init__(
        self,
        header: Header,
        base: Mapping[str, Tensor] | None,
        names: Iterable[str] | None,
        max_bytes: int | None,
    ) -> None:
        self._header = header
        self._base = base
        self._chosen = _choose(header.entries, names)
        self._wanted = set(self._chosen.values())
        self._nbytes = sum(header.entries[position].nbytes for position in self._chosen.values())
        if max_bytes is not None and self._nbytes > max_bytes:
            raise CodecError(
                f"These tensors claim {self._nbytes:,} bytes, over the limit of {max_bytes:,}. "
                "If that is expected, raise max_bytes."
            )

    def records(self, source: ByteSource) -> Iterator[ChunkRecord]:
        for chunk in chunks_of(self._header.entries):
            if any(piece.position in self._wanted for piece in chunk.pieces):
                yield read_record(source, self._header, chunk)
            else:
                skip_record(source, chunk)

    def tensors(
        self, records: Iterable[ChunkRecord], device: torch.device, threads: int | None
    ) -> dict[str, Tensor]:
        threads = parallel.thread_count(threads, self._nbytes)
        bases, streamed = self._bases(), devices.has_streams(device)
        targets = Targets(self._header.entries, self._wanted, device if streamed else _CPU)
        if streamed:
            pipeline.upload(records, targets.words, bases, device, threads)
        else:
            _merge_on_host(records, targets, HostWords(bases, "base"), threads)
        made = {position: targets.tensor(position).to(device) for position in self._wanted}
        return {name: made[position] for name, position in self._chosen.items()}

    def _bases(self) -> dict[int, Tensor]:
        bases = {}
        for position, entry in enumerate(self._header.entries):
            if entry.differenced:
                tensor = counterpart(self._base, entry.name, entry)
                if tensor is None:
                    raise CodecError(
                        f"Tensor {entry.name!r:.80} was encoded against a base of the same dtype "
                        "and shape. Pass that base as base=."
                    )
                bases[position] = tensor
        return bases


def _available(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
        return device if device.type == "cpu" else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises any of these
        raise CodecError(f"Cannot decode to {name!r}: {error}. Choose another device.") from None


def _choose(entries: list[Entry], names: Iterable[str] | None) -> dict[str, int]:
    """Each name asked for, with the position that holds its data."""
    holders = {
        entry.name: position if entry.tied_to is None else entry.tied_to
        for position, entry in enumerate(entries)
    }
    if names is None:
        return holders
    asked = {names} if isinstance(names, str) else set(names)
    if missing := asked - holders.keys():
        raise CodecError(
            f"There is no tensor {min(missing, key=str)!r}. The names are {list(holders)!r:.300}."
        )
    return {name: position for name, position in holders.items() if name in asked}


def _merge_on_host(
    records: Iterable[ChunkRecord], targets: Targets, bases: HostWords, threads: int
) -> None:
    def jobs() -> Iterator[tuple[ChunkRecord, list[Words | None]]]:
        for record in records:
            flats = (targets.words(piece.position) for piece in record.chunk.pieces)
            yield record, [None if flat is None else flat_words(flat) for flat in flats]

    def merge(job: tuple[ChunkRecord, list[Words | None]], space: Workspace) -> None:
        record, flats = job
        chunk, base = record.chunk, None
        expanded = record.planes(space.array("planes", (chunk.width, chunk.words)), space)
        if chunk.differenced:
            base = bases.gather(chunk, space)
            record.check_base(base)
        if len(flats) == 1 and flats[0] is not None:
            _, start, stop = chunk.pieces[0]
            planes.merge(chunk, expanded, base, flats[0][start:stop], space)
            return
        pooled = space.array("pooled", chunk.words, chunk.width)
        planes.merge(chunk, expanded, base, pooled, space)
        for flat, (_, span) in zip(flats, chunk.spans(), strict=True):
            if flat is not None:
                flat[:] = pooled[span]

    parallel.run(jobs(), merge, threads)
