"""How large a file may be, or claim to be. Each is checked before the memory is taken."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedcore.errors import InvalidInput

MAX_BYTES = 8 << 30
"""Of a file, of the arrays in it, of a folder's images, and of a table's inputs."""
MAX_UNPACKED = 4 << 30
MAX_STREAM = 1 << 30
MAX_GROWTH = 200
"""How many times larger than what a file holds its content may be, once that is large."""
SMALL_BYTES = 128 << 20
MAX_COLUMNS = 100_000
MAX_CELLS = 1_000_000_000
MAX_LINE = 4 << 20
MAX_AXES = 8
MAX_PIXELS = 80_000_000

_SMALL_CELLS = 10_000_000


@contextmanager
def within_memory() -> Iterator[None]:
    """For data that is within the limits, and still too much for this machine."""
    try:
        yield
    except MemoryError:
        raise InvalidInput(
            "The data does not fit in the memory that this process may use. Use a part of it, "
            "or give Federation a Dataset that reads it piece by piece."
        ) from None


def check_bytes(what: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidInput(
            f"{what} would take {_sized(size)}, and the limit is {_sized(MAX_BYTES)}. Use a part "
            "of it, or give Federation a Dataset that reads it piece by piece."
        )


def check_unpacked(source: object, size: int, packed: int) -> None:
    """`size` bytes have come out of the first `packed` bytes of a file."""
    if size > MAX_UNPACKED or size > max(SMALL_BYTES, MAX_GROWTH * packed):
        raise InvalidInput(
            f"{source} unpacks to more than the limit, which is {_sized(MAX_UNPACKED)}, and beyond "
            f"{_sized(SMALL_BYTES)} {MAX_GROWTH} times the packed size. If it is real data, "
            "unpack it yourself, or save it as plain CSV."
        )


def array_bytes(what: object, shape: Iterable[int], itemsize: int) -> int:
    """The size of an array that a file declares. An empty one counts as one example."""
    sides = [int(side) for side in shape]
    if len(sides) > MAX_AXES or min(sides, default=0) < 0:
        raise InvalidInput(
            f"{what} declares the shape {tuple(sides[:20])}. An array may have up to {MAX_AXES} "
            "axes, none of them negative. Save it again."
        )
    size = math.prod(side or 1 for side in sides) * max(itemsize, 1)
    check_bytes(f"{what}, of the shape {tuple(sides)},", size)
    return size


def check_columns(source: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InvalidInput(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer, or "
            "save the values as one array in an NPZ file."
        )


def check_cells(source: object, rows: int, columns: int, *, filled: int | None = None) -> None:
    """At most `filled` of the cells hold something."""
    check_columns(source, columns)
    shape, cells = f"{source} spans {rows:,} rows and {columns:,} columns", rows * columns
    if filled is not None and cells > max(_SMALL_CELLS, MAX_GROWTH * filled):
        raise InvalidInput(
            f"{shape}, nearly all empty: beyond {_SMALL_CELLS:,} cells, the limit is {MAX_GROWTH} "
            "for each that is filled. Give all rows the same columns, and delete stray cells."
        )
    if cells > MAX_CELLS:
        raise InvalidInput(f"{shape}, and the limit is {MAX_CELLS:,} cells. Use a part of it.")


def _sized(size: int) -> str:
    return f"{size / 2**30:,.1f}".removesuffix(".0") + " GiB" if size >> 30 else f"{size >> 20} MiB"
