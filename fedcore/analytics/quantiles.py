"""Quantiles from shared bins: each question narrows the bin of every quantile by one digit."""

import math
from collections.abc import Sequence

import numpy as np

from fedcore.analytics.arrays import Floats, Integers, decimal

_EDGES = np.arange(21)
"""A bin's tenths. Twice as many serve the first question, which spans both signs."""
_OF_THE_SPREAD, _OF_THE_DEVIATION = 1e-2, 1e-6


def ranks(counts: Integers, shares: Sequence[float]) -> Integers:
    """For each stratum and share, the two ranks that its quantile lies between."""
    exact = np.maximum(counts - 1, 0)[:, None] * np.array(shares)
    return np.stack([np.floor(exact), np.ceil(exact)], -1).astype(np.int64)


def between(values: Floats, counts: Integers, shares: Sequence[float]) -> Floats:
    """The quantiles, from the values at `ranks`."""
    part = (np.maximum(counts - 1, 0)[:, None] * np.array(shares)) % 1
    found: Floats = values[..., 0] + part * (values[..., 1] - values[..., 0])
    return found


def rounded_down(values: Floats, power: int) -> Floats:
    nearest = np.rint(decimal(values, -power))
    return decimal(nearest - (decimal(nearest, power) > values), power)


class QuantileSearch:
    """For one column. The first stratum is all rows, and `shares` include the three quartiles."""

    def __init__(
        self, counts: Integers, shares: Sequence[float], mean: float, deviation: float, whole: bool
    ) -> None:
        reach = abs(mean) + deviation * math.sqrt(counts[0])  # No value lies further out.
        self.power = max(math.floor(math.log10(reach or 1)) + 1, 1 if whole else -300)
        """Each bin is ten to this power wide."""
        self.unusual = counts
        """For each stratum, its rows outside the median's bin."""
        self._finest = max(deviation * _OF_THE_DEVIATION, (reach or 1) * 1e-13, whole)
        self._counts, self._shares, self._whole = counts, list(shares), whole
        self._ranks = ranks(counts, shares)
        self._bins = np.full(self._ranks.shape, -1, np.int64)

    @property
    def done(self) -> bool:
        low, high = (self._bins[0, self._shares.index(share), 0] for share in (0.25, 0.75))
        return 10.0**self.power <= self._finest or (
            not self._whole and (high - low) * _OF_THE_SPREAD >= 1
        )

    def edges(self) -> Floats:
        return decimal(10 * self._bins[..., None] + _EDGES, self.power - 1)

    def narrow(self, below: Integers) -> None:
        """`below` counts the rows under each of `edges`."""
        tenth = (below[..., 1:-1] <= self._ranks[..., None]).sum(-1)
        inside = np.take_along_axis(np.diff(below), tenth[..., None], -1)
        self.unusual = self._counts - inside[:, self._shares.index(0.5), 0, 0]
        self._bins, self.power = 10 * self._bins + tenth, self.power - 1

    def values(self) -> Floats:
        return between(decimal(self._bins, self.power), self._counts, self._shares)
