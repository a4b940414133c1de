"""Normalizers, each fitted to a pooled `Summary`. A constant column stays finite under all."""

import math
from typing import Literal, Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcore.data.statistics import Summary


class ZScore(msgspec.Struct, frozen=True, tag="zscore"):
    """Mean 0 and variance 1."""

    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        return cls(summary.mean, math.sqrt(summary.variance) or 1.0)

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(values, np.float64) - self.mean) / self.deviation


class MinMax(msgspec.Struct, frozen=True, tag="minmax"):
    """The fitted range becomes 0 to 1. New values may fall outside it."""

    minimum: float
    span: float

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        return cls(summary.minimum, summary.maximum - summary.minimum or 1.0)

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(values, np.float64) - self.minimum) / self.span


class CDF(msgspec.Struct, frozen=True, tag="cdf"):
    """Each value becomes the share of rows below it, with ties counting half."""

    values: tuple[float, ...]
    shares: tuple[float, ...]

    @classmethod
    def fit(cls, summary: Summary) -> Self:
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
