"""Federated statistics: each site sums up a column, and only the summaries are pooled."""

import math
from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from fedcore.errors import InvalidInput

_POINTS = 200
_RANKS = (np.arange(_POINTS) + 0.5) / _POINTS


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """The statistics of one column, in a size that does not depend on its rows.

    Each site sums up its own values, and only the summaries are pooled. Pooled quantiles are within
    0.01 in rank, and the rest is exact up to rounding.

    ```python
    from fedcore.data import Summary, ZScore

    north, south = Summary.of([61.0, 72.5, 80.0]), Summary.of([55.0, 90.0])
    normalize = ZScore.fit(Summary.pool([north, south]))
    print(normalize([70.0, 95.0]))
    ```

    A summary is not private. It holds the extremes and 200 quantiles, which at a site of up to 200
    rows is every value of the column.
    """

    count: int = 0
    """The number of finite values. If there are none, all the figures below are 0."""
    missing: int = 0
    """The number of values that are NaN or infinite."""
    mean: float = 0.0
    """The mean of the finite values."""
    variance: float = 0.0
    """The population variance: the mean squared distance from the mean."""
    minimum: float = 0.0
    """The smallest finite value."""
    maximum: float = 0.0
    """The largest finite value."""
    points: tuple[float, ...] = ()
    """Ascending values that each stand for an equal share of the rows."""

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        """Sum up one column of numbers."""
        column = np.asarray(values, np.float64)
        if column.ndim != 1:
            raise InvalidInput(f"A summary is of one column, not of the shape {column.shape}.")
        present = np.sort(column[np.isfinite(column)])
        if not len(present):
            return cls(missing=len(column))
        # Measuring from a value of the column keeps a constant one exactly constant.
        shifted = present - present[0]
        return cls(
            count=len(present),
            missing=len(column) - len(present),
            mean=float(present[0] + shifted.mean()),
            variance=float(shifted.var()),
            minimum=float(present[0]),
            maximum=float(present[-1]),
            points=tuple(present[(_RANKS * len(present)).astype(int)].tolist()),
        )

    @classmethod
    def pool(cls, summaries: Iterable["Summary"]) -> Self:
        """Give the summary of all sites' rows together, whatever the order of the sites."""
        every = list(summaries)
        missing = sum(site.missing for site in every)
        sites = [site for site in every if site.count]
        if not sites:
            return cls(missing=missing)
        count, low = sum(site.count for site in sites), min(site.minimum for site in sites)
        mean = low + math.fsum(site.count * (site.mean - low) for site in sites) / count
        squares = math.fsum(s.count * (s.variance + (s.mean - mean) ** 2) for s in sites)
        points = np.concatenate([site.points for site in sites])
        order = np.argsort(points)
        weights = np.repeat([site.count for site in sites], _POINTS)[order]
        chosen = np.searchsorted(np.cumsum(weights), _RANKS * weights.sum())
        return cls(
            count=count,
            missing=missing,
            mean=mean,
            variance=squares / count,
            minimum=low,
            maximum=max(site.maximum for site in sites),
            points=tuple(points[order][chosen].tolist()),
        )

    def quantile(self, share: float) -> float:
        """Give a value that has about this share of the rows below it."""
        if not 0 <= share <= 1:
            raise InvalidInput(f"A quantile's share must be from 0 to 1, not {share}.")
        if share in (0, 1) or not self.count:
            return self.maximum if share else self.minimum
        return self.points[int(share * _POINTS)]
