"""Every dtype as unsigned words of one, two, four or eight bytes."""

from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

Words = NDArray[np.unsignedinteger[Any]]
Bytes = NDArray[np.uint8]

UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
SIGNED = {width: np.dtype(f"i{width}") for width in (1, 2, 4, 8)}
# torch has shifts and subtraction for its signed integers only.
TORCH_WORD = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WordType(msgspec.Struct, frozen=True):
    """A dtype as the format sees it. A complex number is two floating words."""

    name: str
    dtype: torch.dtype
    width: int
    floating: bool


def _kind(dtype: torch.dtype) -> WordType:
    width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    floating = width > 1 and (dtype.is_floating_point or dtype.is_complex)
    return WordType(str(dtype).removeprefix("torch."), dtype, width, floating)


# The scale of a quantized tensor lies outside its bytes, so these are not plain data.
_QUANTIZED = ("torch.qint", "torch.quint")

BY_DTYPE = {
    value: _kind(value)
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and not str(value).startswith(_QUANTIZED)
}
BY_NAME = {kind.name: kind for kind in BY_DTYPE.values()}
