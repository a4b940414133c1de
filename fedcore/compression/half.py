"""Updates as 16-bit floats."""

from typing import Literal

import torch
from torch import Tensor

from fedcore.compression.lossy import take
from fedcore.compression.rounding import Rounding
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.weights import Weights

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@identifier("Half")
class Half(Rounding, frozen=True):
    """Sends each value as the nearest 16-bit float. Larger values are capped at its limit."""

    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    """Which 16-bit float to use."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dtype, str) or self.dtype not in _DTYPES:
            raise InvalidInput(f'dtype must be "bfloat16" or "float16", not {self.dtype!r}.')

    def pack(self, name: str, values: Tensor, generator: torch.Generator) -> Weights:
        """Round one tensor's values, as a vector, to 16 bits."""
        dtype = _DTYPES[self.dtype]
        largest = torch.finfo(dtype).max
        return {f"half:{name}": values.clamp(-largest, largest).to(dtype)}

    def unpack(self, name: str, sent: Weights, length: int) -> Tensor:
        """Take a tensor's `length` values from what was sent."""
        return take(sent, f"half:{name}", length, _DTYPES[self.dtype])
