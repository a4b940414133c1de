"""Bytes to named tensors. Nothing that is read is trusted."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedcore.codec import parallel, records
from fedcore.codec.dtypes import UNSIGNED, Words
from fedcore.codec.header import Entry, damaged, read_header
from fedcore.codec.layout import CHUNK_BYTES, chunks_of, stored_bytes
from fedcore.codec.planes import Splitter
from fedcore.codec.streams import FileSource, MemorySource, Readable, Source, truncated
from fedcore.codec.words import HostWords, counterpart
from fedcore.errors import CodecError

MAX_BYTES = 4 * 2**30


def decode(
    data: bytes | bytearray | memoryview,
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
    max_bytes: int | None = MAX_BYTES,
) -> dict[str, Tensor]:
    source = MemorySource(data)
    tensors = _read(source, base, threads, max_bytes)
    if source.remaining:
        raise damaged(f"{source.remaining:,} bytes follow their end")
    return tensors


def read(
    file: Readable,
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
    max_bytes: int | None = MAX_BYTES,
) -> dict[str, Tensor]:
    return _read(FileSource(file), base, threads, max_bytes)


def _read(
    source: Source, base: Mapping[str, Tensor] | None, threads: int | None, max_bytes: int | None
) -> dict[str, Tensor]:
    header = read_header(source)
    entries = header.entries
    claimed = sum(entry.nbytes for entry in entries)
    if max_bytes is not None and claimed > max_bytes:
        raise CodecError(f"These tensors take {claimed:,} bytes, over max_bytes={max_bytes:,}.")
    nbytes = stored_bytes(entries)
    bases, flat, tensors = {}, {}, {}
    for position, entry in enumerate(entries):
        if entry.differenced:
            if (old := counterpart(base, entry.name, entry)) is None:
                raise CodecError(f"Pass the base of {entry.name!r}.")
            bases[position] = old
        if entry.tied_to is not None:
            tensors[entry.name] = tensors[entries[entry.tied_to].name]
        else:
            tensor = tensors[entry.name] = torch.empty(entry.shape, dtype=entry.kind.dtype)
            if entry.nbytes:
                flat[position] = (
                    tensor.view(-1).view(torch.uint8).numpy().view(UNSIGNED[entry.kind.width])
                )
    base_words = HostWords(bases)

    def worker():
        splitter = Splitter(min(nbytes, CHUNK_BYTES))

        def work(record):
            chunk = record.chunk
            planes = record.planes(header)
            old = base_words.gather(chunk) if chunk.differenced else None
            if old is not None:
                record.check_base(header, old)
            out = np.empty(chunk.words, UNSIGNED[chunk.width])
            splitter.merge(chunk, planes, old, out)
            for piece, span in chunk.spans():
                flat[piece.position][piece.start : piece.stop] = out[span]

        return work

    jobs = (
        records.next_record(source, n, c, wanted=True) for n, c in enumerate(chunks_of(entries))
    )
    parallel.run(jobs, worker, parallel.thread_count(threads, nbytes))
    return tensors
