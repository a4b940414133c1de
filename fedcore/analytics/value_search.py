"""Finding the values of columns from counts alone, so that no site sends a value or is told apart.

Floats are ordered as their bit patterns. Each question splits every range of patterns that is still
of interest into 16, so the result does not depend on how the rows are dealt to the sites.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.analytics.arrays import Integers

_BITS = 4


def sorted_patterns(values: NDArray[Any]) -> NDArray[Any]:
    """For `count_ranges`. NaN is left out."""
    bits = (values[~np.isnan(values)] + 0).view(f"u{values.itemsize}")  # -0.0 + 0 is 0.0.
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    return np.sort(np.where(bits & sign, ~bits, bits | sign))


def count_ranges(patterns: NDArray[Any], starts: NDArray[Any], shift: int) -> Integers:
    """How many values lie in each sixteenth of the ranges that begin at `starts`."""
    firsts = _parts(starts.astype(patterns.dtype), shift)
    lasts = firsts + patterns.dtype.type((1 << shift) - 1)
    ends: Integers = np.searchsorted(patterns, lasts, "right")
    return ends - np.searchsorted(patterns, firsts)


async def search(
    count: Callable[[list[NDArray[Any]], int], Awaitable[Integers]],
    columns: int,
    dtype: type[np.floating[Any]],
    most: int,
) -> list[tuple[NDArray[Any], bool]]:
    """For each column its distinct values and True; or, if it has over `most`, so many quantiles
    from its least value on, and False. `count` joins the columns' `count_ranges`."""
    size = np.dtype(dtype).itemsize
    starts: list[NDArray[Any]] = [np.zeros(1, f"u{size}") for _ in range(columns)]
    below: list[NDArray[Any]] = [np.zeros(1, np.int64) for _ in range(columns)]
    complete, totals = [True] * columns, list[int]()
    for shift in range(8 * size - _BITS, -1, -_BITS):
        counted = _split(await count(starts, shift), starts)
        totals = totals or [int(each.sum()) for each in counted]
        for column, counts in enumerate(counted):
            before = (below[column][:, None] + counts.cumsum(1) - counts).ravel()
            kept = np.flatnonzero(counts)
            if len(kept) > most or not complete[column]:
                complete[column] = False
                ranks = np.arange(most) * totals[column] // most
                kept = kept[np.unique(np.searchsorted(before[kept], ranks, "right") - 1)]
            starts[column], below[column] = _parts(starts[column], shift)[kept], before[kept]
    sign = np.dtype(f"u{size}").type(1 << 8 * size - 1)
    values = (np.where(each & sign, each ^ sign, ~each).view(dtype) for each in starts)
    return list(zip(values, complete, strict=True))


def _parts(starts: NDArray[Any], shift: int) -> NDArray[Any]:
    steps = np.arange(1 << _BITS, dtype=starts.dtype) << starts.dtype.type(shift)
    parts: NDArray[Any] = (starts[:, None] + steps).ravel()
    return parts


def _split(counts: Integers, starts: Sequence[NDArray[Any]]) -> list[Integers]:
    ends = np.cumsum([len(each) for each in starts])[:-1]
    return np.split(counts.reshape(-1, 1 << _BITS), ends)
