"""One number for each round, and a few hundred points that draw the same picture."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_BUCKETS = 200
_BUCKETS_OF_A_MEAN = 60
"""Fewer, since a comparison draws many lines in each chart."""


class Series:
    def __init__(self) -> None:
        self.rounds = array("q")
        self.values = array("d")

    def put(self, round: int, value: float) -> None:
        """A round that is played again replaces itself and all later ones."""
        while self.rounds and self.rounds[-1] >= round:
            self.rounds.pop()
            self.values.pop()
        self.rounds.append(round)
        self.values.append(value)

    @property
    def last(self) -> float:
        return self.values[-1] if self.values else 0.0

    def between(self, first: int, last: int) -> tuple["array[int]", "array[float]"]:
        span = slice(bisect_left(self.rounds, first), bisect_right(self.rounds, last))
        return self.rounds[span], self.values[span]

    def outline(self, first: int, last: int) -> list[tuple[int, float]]:
        rounds, values = self.between(first, last)
        return [(rounds[place], values[place]) for place in _outlined(values, _BUCKETS)]


def mean_outline(
    several: Sequence[Series], first: int, last: int
) -> list[tuple[int, float, float, int]]:
    """Each round with the mean, the sample deviation and the number of the values that it has."""
    parts = zip(*(series.between(first, last) for series in several), strict=True)
    all_rounds, values = map(np.concatenate, parts)
    rounds, places, counts = np.unique(all_rounds, return_inverse=True, return_counts=True)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.bincount(places, values) / counts
        squares = np.bincount(places, (values - means[places]) ** 2)
    deviations = np.sqrt(squares / np.maximum(counts - 1, 1))
    kept = _outlined(means, _BUCKETS_OF_A_MEAN)
    return list(zip(*(c[kept].tolist() for c in (rounds, means, deviations, counts)), strict=True))


def _outlined(numbers: ArrayLike, count: int) -> list[int]:
    """The places of the ends, and of each bucket's lowest, highest and first value that is not
    finite, so that no spike is lost."""
    if len(values := np.array(numbers)) <= 2 * count:
        return list(range(len(values)))
    width = -(-len(values) // count)
    buckets = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    finite, starts = np.isfinite(buckets), np.arange(0, buckets.size, width)
    picks = (
        starts + np.where(finite, buckets, np.inf).argmin(axis=1),
        starts + np.where(finite, buckets, -np.inf).argmax(axis=1),
        (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        np.array([0, len(values) - 1]),
    )
    return sorted(set(np.concatenate(picks).tolist()))
