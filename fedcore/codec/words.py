"""A tensor's bits as words, in row-major order, without copying the whole of it."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedcore.codec.dtypes import BY_DTYPE, TORCH_WORD, Words
from fedcore.codec.header import MAX_DIMENSIONS, Entry
from fedcore.codec.layout import Chunk
from fedcore.codec.workspace import Workspace
from fedcore.errors import CodecError


def require_mapping(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise CodecError(
            "Give a mapping of names to tensors, such as a state_dict(), "
            f"not a {type(tensors).__name__}."
        )


def require_plain(name: object, tensor: object) -> None:
    if not isinstance(name, str):
        raise CodecError(f"Tensors are named by strings, not by {name!r:.80}.")
    if not isinstance(tensor, Tensor):
        raise CodecError(f"{name!r} is a {type(tensor).__name__}. Only tensors can be encoded.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in BY_DTYPE:
        raise CodecError(
            f"{name!r} is sparse, nested or quantized. Encode its parts, such as "
            "to_dense(), unbind() or int_repr()."
        )
    if torch.nn.parameter.is_lazy(tensor) or (tensor.numel() and not _has_memory(tensor)):
        raise CodecError(f"{name!r} holds no data of its own. Load, initialize or gather it first.")
    if tensor.dim() > MAX_DIMENSIONS:
        raise CodecError(f"{name!r} has over {MAX_DIMENSIONS} dimensions. Reshape it.")


def _has_memory(tensor: Tensor) -> bool:
    """Meta tensors, wrappers such as DTensor, and shards that were freed have none."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def counterpart(
    base: Mapping[str, Tensor] | None, name: str, like: Tensor | Entry
) -> Tensor | None:
    """The base's tensor of this name, if it has the same dtype and shape."""
    if base is None:
        return None
    require_mapping(base)
    if name not in base:
        return None
    tensor = base[name]
    require_plain(name, tensor)
    dtype = like.kind.dtype if isinstance(like, Entry) else like.dtype
    return tensor if (tensor.dtype, tensor.shape) == (dtype, like.shape) else None


def as_words(tensor: Tensor) -> Tensor:
    """A view of the same bits as signed integers, with the strides kept."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    width = BY_DTYPE[tensor.dtype].width
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(TORCH_WORD[width])


def blocks(words: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together hold a range of the words, whatever the strides."""
    if words.dim() == 1 or words.is_contiguous():
        yield words.view(-1)[start:stop]
        return
    row = words.numel() // len(words)
    first, last = start // row, (stop - 1) // row
    yield from blocks(words[first], start - first * row, min(row, stop - first * row))
    if last > first + 1:
        yield words[first + 1 : last]
    if last > first:
        yield from blocks(words[last], 0, stop - last * row)


class HostWords:
    """The words of some tensors, by their position in the index, a chunk at a time."""

    def __init__(self, tensors: Mapping[int, Tensor], buffer: str) -> None:
        self._buffer = buffer
        self._words = {
            position: flat_words(tensor) if _is_flat(tensor) else as_words(tensor)
            for position, tensor in tensors.items()
        }

    def gather(self, chunk: Chunk, space: Workspace) -> Words:
        parts = []
        for position, start, stop in chunk.pieces:
            words = self._words[position]
            if isinstance(words, Tensor):
                parts += [flat_words(b.contiguous().cpu()) for b in blocks(words, start, stop)]
            else:
                parts.append(words[start:stop])
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, out=space.array(self._buffer, chunk.words, chunk.width))


def flat_words(tensor: Tensor) -> Words:
    """The memory of a contiguous CPU tensor."""
    return np.asarray(_Memory(tensor))


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class _Memory:
    """Unlike `Tensor.numpy`, this takes every dtype and leaves the storage resizable."""

    def __init__(self, tensor: Tensor) -> None:
        width = BY_DTYPE[tensor.dtype].width
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": (tensor.nbytes // width,),
            "typestr": f"<u{width}",
        }
