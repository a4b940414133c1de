"""Named tensors to bytes."""

import io
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from fedcore.codec import device, parallel, planes, records
from fedcore.codec.dtypes import BY_DTYPE, Bytes, Words
from fedcore.codec.header import Entry, pack_header
from fedcore.codec.layout import Chunk, chunks_of, stored_bytes
from fedcore.codec.memory import HUGE_BYTES, MemoryFile
from fedcore.codec.streams import Writable, write_all
from fedcore.codec.words import HostWords, counterpart, require_mapping, require_plain
from fedcore.codec.workspace import Workspace
from fedcore.errors import CodecError
from fedcore.weights import devices


def encode(
    tensors: Mapping[str, Tensor],
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
) -> bytes:
    """Encode named tensors, from any device, so that `decode` gives back every bit.

    Every dtype is exact, NaN payloads and negative zero included. Names that are the same view of
    the same memory are stored once.

    Args:
        tensors: Tensors by name, such as a `state_dict()`.
        base: A tensor that this has with the same name, dtype and shape is stored as a difference
            of bit patterns, and so costs only what changed. Others are stored whole.
        threads: The default is `torch.get_num_threads()`, and at most 8. It never changes the
            bytes.

    Raises:
        CodecError: A tensor is sparse, nested or of a `qint` dtype. Encode its parts.
    """
    writer = _Writer(tensors, base, threads)
    if writer.nbytes < HUGE_BYTES:
        small = io.BytesIO()
        writer.write(small.writelines)
        return small.getvalue()
    large = MemoryFile(writer.most_bytes())
    writer.write(large.append)
    return large.getvalue()


def write(
    file: Writable,
    tensors: Mapping[str, Tensor],
    base: Mapping[str, Tensor] | None = None,
    *,
    threads: int | None = None,
) -> int:
    """Stream what `encode` returns to a binary file, and return its length.

    It works in chunks of 2 MiB and holds a few for each thread, whatever the tensors' sizes and
    strides. The file may be a pipe or a socket's `makefile("wb")`, and is neither flushed nor
    closed. Its `write` must not keep the buffer that it is given.
    """
    if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
        raise CodecError(f"write takes a file opened with 'wb', not {type(file).__name__}.")
    written = 0

    def emit(parts: list[memoryview]) -> None:
        nonlocal written
        for part in parts:
            write_all(file, part)
            written += len(part)

    _Writer(tensors, base, threads).write(emit)
    return written


class _Writer:
    def __init__(
        self, tensors: Mapping[str, Tensor], base: Mapping[str, Tensor] | None, threads: int | None
    ) -> None:
        entries, self._stored, self._bases = _index(tensors, base)
        self.nbytes = stored_bytes(entries)
        self._threads = parallel.thread_count(threads, self.nbytes)
        self._header, self._start = pack_header(entries)
        self._chunks = list(chunks_of(entries))

    def most_bytes(self) -> int:
        return len(self._start) + self.nbytes + records.MAX_OVERHEAD * len(self._chunks)

    def write(self, emit: Callable[[list[memoryview]], parallel.Step | None]) -> None:
        def pack(job: tuple[Chunk, Bytes, Words | None], space: Workspace) -> parallel.Finish:
            return partial(emit, records.pack(self._header, *job, space))

        def split_and_pack(chunk: Chunk, space: Workspace) -> parallel.Finish:
            base = base_words.gather(chunk, space) if chunk.differenced else None
            split = planes.split(chunk, words.gather(chunk, space), base, space)
            return pack((chunk, split, base), space)

        if step := emit([memoryview(self._start)]):
            step()
        places = (tensor.device for tensor in self._stored.values())
        if place := next(filter(devices.has_streams, places), None):
            device.download(self._chunks, self._stored, self._bases, place, pack, self._threads)
        else:
            words, base_words = HostWords(self._stored, "pooled"), HostWords(self._bases, "base")
            parallel.run(self._chunks, split_and_pack, self._threads)


def _index(
    tensors: Mapping[str, Tensor], base: Mapping[str, Tensor] | None
) -> tuple[list[Entry], dict[int, Tensor], dict[int, Tensor]]:
    """The entries, and by position the tensors to store and those to subtract from them."""
    require_mapping(tensors)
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
