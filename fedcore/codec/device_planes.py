"""`planes` again, in torch, for any device. torch has only signed words, hence the masks."""

import torch
from torch import Tensor

from fedcore.codec.dtypes import TORCH_WORD
from fedcore.codec.layout import Chunk


def split(chunk: Chunk, words: Tensor, base: Tensor | None) -> Tensor:
    """One row for each plane. `words` is contiguous, and is overwritten."""
    if base is not None:
        words -= base
        words = (words << 1) ^ (words >> (8 * chunk.width - 1))
    if chunk.rotated:
        top = _top_bits(chunk, words)
        top.copy_((top << 1) | ((top >> 15) & 1))
    return words.view(torch.uint8).view(chunk.words, chunk.width).T.contiguous()


def merge(chunk: Chunk, planes: Tensor, base: Tensor | None) -> Tensor:
    """The inverse of `split`."""
    words = planes.new_empty(chunk.words, dtype=TORCH_WORD[chunk.width])
    words.view(torch.uint8).view(chunk.words, chunk.width).copy_(planes.T)
    if chunk.rotated:
        top = _top_bits(chunk, words)
        top.copy_(_halved(top) | (top << 15))
    if base is not None:
        words = (_halved(words) ^ -(words & 1)) + base
    return words


def _top_bits(chunk: Chunk, words: Tensor) -> Tensor:
    return words.view(torch.int16).view(chunk.words, -1)[:, -1]


def _halved(words: Tensor) -> Tensor:
    return (words >> 1) & torch.iinfo(words.dtype).max
