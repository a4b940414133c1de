"""Pooling the means and deviations of a schema's numbers, as a federation of one round.

A site's update is four sums for each column, divided by its rows, so that the ordinary weighted
mean adds them up. No single value leaves: no minimum, maximum or quantile. The figures are rounded
to three digits of the deviation, and a column is left out if they would give away a small count.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.data import ZScore
from fedcore.data.schema.definition import Schema
from fedcore.data.wording import listed
from fedcore.metrics import Split
from fedcore.results import TestResult, TrainResult

MIN_CELL = 5
"""Holds at a site whose policy asks for less, or that has none."""
_SITES_APART = 0.8
"""The share of a column's variance that lies between sites, above which their units are suspect."""


class ScaleSums(nn.Module):
    """For each column: the weight, and times that the mean, its square, and the variance."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.sums = nn.Parameter(torch.zeros(len(schema.unscaled), 4, dtype=torch.float64))


class ScaleTask(Struct, frozen=True):
    """Answers with figures that are worked out beforehand, so that a dry run can show them."""

    moments: list[tuple[int, float, float]] = []
    """For each column a weight, a mean and a deviation. A column that is held back has zeros."""
    rows: int = 0
    sends: str = "zeros in place of the scales, since no noise would protect them"

    runs = "one round that pools the scales of the schema's numbers"
    framework = "pytorch"
    tests = False

    @classmethod
    def of(cls, schema: Schema, train: TensorDataset, min_cell: int) -> "ScaleTask":
        """`train` is encoded by `schema.preprocessing()`."""
        columns, least = _numbers(schema, *train.tensors), max(min_cell, MIN_CELL)
        moments = {name: _released(columns[name], least) for name in schema.unscaled}
        shown = (f"{name} ({n:,}, {m:g}, {d:g})" for name, (n, m, d) in moments.items() if n)
        figures = f"the count, mean and deviation of {listed(shown, 100) or 'no column'}"
        sends = f"its count of rows; {figures}"
        return cls(list(moments.values()), len(train), sends)

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """`config` is the training's, so that a policy that forbids it declines now."""

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        with torch.no_grad():
            rows = model.get_parameter("sums")
            for sums, (weight, mean, deviation) in zip(rows, self.moments, strict=False):
                figures = torch.tensor([1, mean, mean**2, deviation**2], dtype=torch.float64)
                sums.copy_(figures * weight / self.rows)
        return TrainResult(examples=self.rows)

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        return TestResult()


def pooled(schema: Schema, sums: Tensor, notes: list[str]) -> dict[str, ZScore]:
    """The scale of each column that some site has described."""
    scales = {}
    for name, (weight, *rest) in zip(schema.unscaled, sums.tolist(), strict=True):
        if not weight > 0:
            continue
        mean, square, within = (each / weight for each in rest)
        between = max(square - mean * mean, 0.0)
        if 0 < (variance := within + between) < math.inf:
            scales[name] = ZScore(mean, math.sqrt(variance))
            if between > _SITES_APART * variance:
                notes.append(
                    f"{name!r} differs far more between the sites than within them. Check that "
                    "they use one unit, and give it a range in the schema."
                )
    return scales


def _numbers(schema: Schema, x: Tensor, y: Tensor) -> dict[str, NDArray[np.float64]]:
    """Each number in its own unit again, with NaN where it is missing."""
    names = schema.preprocessing().input_names
    places = {name: place for place, name in reversed(list(enumerate(names)))}
    found = {}
    for name in schema.unscaled:
        if name == schema.label:
            values = y[:, 0].double().numpy()
        else:
            value, missing = x[:, places[name] : places[name] + 2].double().numpy().T
            values = np.where(missing > 0, np.nan, value)
        prior = schema.columns[name].prior or ZScore()
        found[name] = values * prior.deviation + prior.mean
    return found


def _released(column: NDArray[np.float64], least: int) -> tuple[int, float, float]:
    """A column's weight, mean and deviation, such that they give no count below `least`."""
    values = column[np.isfinite(column)]
    # The mean of a column that is mostly one value, such as a rare diagnosis, counts the others.
    # Of up to three values, the three figures give every count.
    counts = np.unique(values, return_counts=True)[1]
    if len(values) - counts.max(initial=0) < least or (len(counts) <= 3 and counts.min() < least):
        return 0, 0.0, 0.0
    # An exact weight would count a few missing values, as would the denominator of an exact mean.
    weight = len(column) if len(column) - len(values) < least else len(values)
    digits = 2 - math.floor(math.log10(values.std()))
    return weight, round(float(values.mean()), digits), round(float(values.std()), digits)
