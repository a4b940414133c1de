"""Normalizers, each fitted to a pooled `Summary`. A constant column stays finite under all."""

import math
from typing import Literal, Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcore.data.statistics import Summary


class ZScore(msgspec.Struct, frozen=True, tag="zscore"):
    """Scales a column to mean 0 and variance 1. A constant column becomes 0.

    Call it on values to scale them.
    """

    mean: float = 0.0
    """What is subtracted from each value."""
    deviation: float = 1.0
    """What the difference is divided by."""

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        """Take the mean and the standard deviation from a column's summary."""
        return cls(summary.mean, math.sqrt(summary.variance) or 1.0)

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(values, np.float64) - self.mean) / self.deviation


class MinMax(msgspec.Struct, frozen=True, tag="minmax"):
    """Scales the fitted range of a column to 0 to 1. A constant column becomes 0.

    Call it on values to scale them. New values may fall outside that range.
    """

    minimum: float
    """The value that becomes 0."""
    span: float
    """The distance from there to the value that becomes 1."""

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        """Take the range from a column's summary."""
        return cls(summary.minimum, summary.maximum - summary.minimum or 1.0)

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(values, np.float64) - self.minimum) / self.span


class CDF(msgspec.Struct, frozen=True, tag="cdf"):
    """Replaces each value by the share of rows below it, which tames outliers.

    Call it on values to scale them. Ties count half, so a constant column becomes 0.5.
    """

    values: tuple[float, ...]
    """Ascending values, between which the shares are interpolated."""
    shares: tuple[float, ...]
    """The share of rows below each of `values`."""

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        """Take the distribution from the quantiles of a column's summary."""
        points = [summary.minimum, *summary.points, summary.maximum]
        values, counts = np.unique(points, return_counts=True)
        shares = (np.cumsum(counts) - counts / 2) / len(points)
        return cls(tuple(values.tolist()), tuple(shares.tolist()))

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(values, np.float64), self.values, self.shares))


Normalizer: TypeAlias = ZScore | MinMax | CDF
Normalization: TypeAlias = Literal["zscore", "minmax", "cdf", "none"]


def fit_normalizer(name: Normalization, summary: Summary) -> Normalizer:
    match name:
        case "zscore":
            return ZScore.fit(summary)
        case "minmax":
            return MinMax.fit(summary)
        case "cdf":
            return CDF.fit(summary)
        case "none":
            return ZScore()
