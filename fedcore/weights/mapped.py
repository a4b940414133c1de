"""Large weights in files that have no name, so that they need not all be in memory at once.

A mapped tensor is an ordinary tensor, whose pages the system reads in as they are touched. Code
that goes through two sets of weights together does so `in_pieces`, which keeps few pages in.
"""

import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

__all__ = ["page_out", "spill"]

_PIECE = 1 << 20
_FILES: "set[weakref.ref[_MappedFile]]" = set()


class _MappedFile(mmap.mmap):
    """It lasts as long as one of its tensors does."""

    file: IO[bytes]
    address: int


def spill(weights: Mapping[str, Tensor], folder: Path | None) -> None:
    """Move these tensors, in place, into an unnamed file in `folder`. No other thread may be using
    them.

    Raises `OSError`, and leaves them as they were, if the folder cannot take them.
    """
    unique = {id(each): each for each in weights.values() if each.numel() and _is_flat(each)}
    tensors = [each for each in unique.values() if not is_mapped(each)]
    if not tensors or not hasattr(mmap, "MADV_DONTNEED"):
        return
    file, offsets = tempfile.TemporaryFile(dir=folder), []  # noqa: SIM115
    try:
        for tensor in tensors:
            offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        mapped = _MappedFile(file.fileno(), 0)
    except OSError:
        file.close()
        raise
    weakref.finalize(mapped, file.close)
    mapped.file, mapped.address = file, torch.frombuffer(mapped, dtype=torch.uint8).data_ptr()
    _FILES.add(weakref.ref(mapped, _FILES.discard))
    for tensor, offset in zip(tensors, offsets, strict=True):
        tensor.data = _view(mapped, offset, tensor)


def page_out() -> None:
    """Release the memory of all mapped tensors. They keep their values, so any thread may call
    it.
    """
    for mapped in _open_files():
        mapped.madvise(mmap.MADV_DONTNEED)


def release_memory() -> None:
    """`page_out`, and give back the memory of freed tensors too, which glibc would keep."""
    if _FILES:
        page_out()
        if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)


def in_pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching parts of tensors of one shape, for work on each number by itself."""
    return _pieces(tensors) if _FILES and any(map(is_mapped, tensors)) else (tensors,)


def is_mapped(tensor: Tensor) -> bool:
    return _file_of(tensor) is not None


def copy_on_write(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the mapped tensors, which must change no more. A page takes memory once used."""
    release_memory()
    private: dict[int, mmap.mmap] = {}
    copies = {}
    for name, tensor in weights.items():
        if (mapped := _file_of(tensor)) is not None:
            if mapped.address not in private:
                private[mapped.address] = mmap.mmap(mapped.file.fileno(), 0, mmap.MAP_PRIVATE)
            copies[name] = _view(
                private[mapped.address], tensor.data_ptr() - mapped.address, tensor
            )
    return copies


def _pieces(tensors: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    parts = [t.view(-1).split(_PIECE) if all(map(_is_flat, tensors)) else [t] for t in tensors]
    for piece in zip(*parts, strict=True):
        yield piece
        page_out()


def _open_files() -> list[_MappedFile]:
    return [mapped for each in _FILES.copy() if (mapped := each()) is not None]


def _file_of(tensor: Tensor) -> _MappedFile | None:
    if not _FILES or not _is_flat(tensor):
        return None
    address = tensor.data_ptr()
    return next((each for each in _open_files() if 0 <= address - each.address < len(each)), None)


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _view(mapped: mmap.mmap, offset: int, like: Tensor) -> Tensor:
    flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=offset)
    return flat.view(like.shape).detach()
