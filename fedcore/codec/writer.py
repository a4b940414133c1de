"""Named tensors to bytes."""

import io
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from fedcore.codec import parallel, records
from fedcore.codec.dtypes import BY_DTYPE
from fedcore.codec.header import Entry, pack_header
from fedcore.codec.layout import CHUNK_BYTES, Chunk, chunks_of, stored_bytes
from fedcore.codec.planes import Splitter
from fedcore.codec.streams import Writable, write_all
from fedcore.codec.words import HostWords, counterpart, require_plain
from fedcore.errors import CodecError


def encode(
    tensors: Mapping[str, Tensor],
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
) -> bytes:
    """Encode tensors bit for bit."""
    file = io.BytesIO()
    write(file, tensors, base, threads=threads)
    return file.getvalue()


def write(
    file: Writable,
    tensors: Mapping[str, Tensor],
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
) -> int:
    """Stream what `encode` returns to a binary file, and return its length."""
    entries, stored, bases = _index(tensors, base)
    nbytes = stored_bytes(entries)
    threads = parallel.thread_count(threads, nbytes)
    header, start = pack_header(entries)
    words, base_words = HostWords(stored), HostWords(bases)
    written = 0

    def emit(parts: list[memoryview]) -> None:
        nonlocal written
        for part in parts:
            write_all(file, part)
            written += len(part)

    def worker() -> Callable[[tuple[int, Chunk]], parallel.Finish]:
        splitter = Splitter(min(nbytes, CHUNK_BYTES))

        def work(job: tuple[int, Chunk]) -> parallel.Finish:
            number, chunk = job
            old = base_words.gather(chunk) if chunk.differenced else None
            planes = splitter.split(chunk, words.gather(chunk), old)
            return partial(emit, records.pack(header, number, chunk, planes, old))

        return work

    emit([memoryview(start)])
    parallel.run(enumerate(chunks_of(entries)), worker, threads)
    return written


def _index(
    tensors: Mapping[str, Tensor], base: Mapping[str, Tensor] | None
) -> tuple[list[Entry], dict[int, Tensor], dict[int, Tensor]]:
    """The entries, and by position the tensors to store and those to subtract from them."""
    if not isinstance(tensors, Mapping):
        raise CodecError(
            f"Give a mapping of names to tensors, such as a state_dict(), "
            f"not a {type(tensors).__name__}."
        )
    entries: list[Entry] = []
    stored: dict[int, Tensor] = {}
    bases: dict[int, Tensor] = {}
    seen: dict[object, int] = {}
    for position, (name, tensor) in enumerate(tensors.items()):
        require_plain(name, tensor)
        first = seen.setdefault(_identity(tensor), position) if tensor.numel() else position
        if first == position and tensor.numel():
            stored[position] = tensor
            if (old := counterpart(base, name, tensor)) is not None:
                bases[position] = old
        entries.append(
            Entry(
                raw_name=name.encode(errors="surrogatepass"),
                dtype=BY_DTYPE[tensor.dtype].name,
                shape=tuple(tensor.shape),
                differenced=position in bases,
                tied_to=None if first == position else first,
            )
        )
    return entries, stored, bases


def _identity(tensor: Tensor) -> object:
    """Equal for tensors that are the same view of the same memory."""
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
