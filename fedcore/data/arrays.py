"""Examples that arrive as arrays."""

from typing import Any

import msgspec
from numpy.typing import NDArray


class Part(msgspec.Struct, frozen=True):
    name: str
    x: NDArray[Any]
    y: NDArray[Any]
