"""Signs that a data set, though well formed, will not teach what its owner hopes."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.features import Category, Feature, Number
from fedcore.data.wording import counted, listed
from fedcore.seeds import numpy_generator

_LEAK = 0.02
"""A column leaks the label if it predicts it with under this share of the errors of chance."""
_ENOUGH = 10
_MOST_SITES = 100
"""More clients than this are devices or people, whose labels are expected to differ."""


def leaks(
    features: Sequence[Feature], x: NDArray[Any], y: NDArray[Any], *, classification: bool
) -> str | None:
    """A sentence on the columns that give the label away, as a date of death gives away death.

    A sample of the encoded rows is sorted by each column of numbers or categories, and each row's
    label is compared with its neighbour's. A leak through free text, or through several columns
    together, is not found.
    """
    if len(y) < 2 * _ENOUGH or len(features) == 1:  # The only input is meant to tell the label.
        return None
    # In a file that is sorted by its label, neighbours would agree whatever the column.
    shuffled = numpy_generator(0, "leaks").permutation(len(y))
    labels = y[shuffled].reshape(len(y), -1).T
    judges = [_Neighbours(each, classification) for each in labels]
    found, end = [], 0
    for feature in features:
        start, end = end, end + len(feature.names)
        if isinstance(feature, Number):
            missing = x[:, end - 1] > 0 if feature.flagged else False
            values = np.where(missing, np.finfo(np.float32).max, x[:, start])
        elif isinstance(feature, Category):
            values = x[:, start:end] @ np.arange(1, end - start + 1, dtype=np.float32)
        else:
            continue
        order = values[shuffled].argsort(kind="stable")
        ties = np.diff(values[shuffled][order]) == 0
        if any(each.agree(order, ties, isinstance(feature, Number)) for each in judges):
            found.append(repr(feature.column))
    if not found:
        return None
    gives = "gives" if len(found) == 1 else "each give"
    return (
        f"{listed(found)} {gives} the label away, so any model will score well. If a column is "
        "not yet known when a prediction is needed, list it in `ignore`."
    )


class _Neighbours:
    """Predicts each row's label by that of the row before it, in the order of some column."""

    def __init__(self, label: NDArray[Any], classification: bool) -> None:
        _, inverse, counts = np.unique(label, return_inverse=True, return_counts=True)
        self._classification = classification
        self._label = inverse if classification else (np.cumsum(counts) - counts / 2)[inverse]
        gini = 1 - ((counts / len(label)) ** 2).sum()
        self._chance = gini if classification else 2 * self._label.var()
        self._borders = len(counts) - 1 if classification else 0

    def agree(self, order: NDArray[Any], ties: NDArray[np.bool_], ordered: bool) -> bool:
        steps = np.diff(self._label[order])
        errors = steps != 0 if self._classification else 2 * steps**2
        by_value = ties.mean() >= 0.9 and self._is_small(errors[ties], 0)
        return bool(by_value or (ordered and self._is_small(errors, self._borders)))

    def _is_small(self, errors: NDArray[Any], unavoidable: int) -> bool:
        by_chance = self._chance * len(errors) - unavoidable
        return bool(by_chance >= _ENOUGH and errors.sum() - unavoidable <= _LEAK * by_chance)


def apart_classes(classes: Mapping[str, NDArray[Any]], names: Sequence[str]) -> str | None:
    """A sentence on two sites whose classes barely overlap, given each site's class numbers.

    Either they have under a fifth of their rows in each other's classes (yes, no and 0, 1), or each
    has classes of its own and they share at most a third (0, 1 and 1, 2).
    """
    large = _comparable(classes)
    shares = {s: np.bincount(own, minlength=len(names)) / len(own) for s, own in large.items()}

    def described(site: str) -> str:
        common = np.argsort(-shares[site], kind="stable")[: np.count_nonzero(shares[site])]
        return f"{site} has {listed((repr(names[number]) for number in common), 4)}"

    for one, other in combinations(shares, 2):
        here, there = shares[one] > 0, shares[other] > 0
        both = int((here & there).sum())
        shifted = 3 * both <= (here | there).sum() and both < min(here.sum(), there.sum())
        if shifted or max(shares[one][there].sum(), shares[other][here].sum()) < 0.2:
            return (
                f"The labels of two sites barely overlap: {described(one)}, and "
                f"{described(other)}. If they code the same classes differently, merge them with "
                "`classes`."
            )
    return None


def apart_quantities(values: Mapping[str, NDArray[np.float64]], label: str) -> str | None:
    """A sentence on two sites where the middle 90% of a quantity's values do not meet."""
    if not (large := _comparable(values)):
        return None
    ranges = {site: np.quantile(own, [0.05, 0.95]) for site, own in large.items()}
    low, high = min(ranges, key=lambda s: ranges[s][1]), max(ranges, key=lambda s: ranges[s][0])
    if ranges[low][1] >= ranges[high][0]:
        return None
    spans = [f"{ranges[site][0]:.4g} to {ranges[site][1]:.4g} at {site}" for site in (low, high)]
    return (
        f"The labels of two sites barely overlap: {label!r} is mostly {listed(spans)}. "
        "Check that they use the same unit."
    )


def _comparable(sites: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    large = {site: own for site, own in sites.items() if len(own) >= _ENOUGH}
    return large if len(sites) <= _MOST_SITES else {}


def split_groups(groups: NDArray[Any], is_test: NDArray[np.bool_], column: object) -> str | None:
    """A sentence on groups that the source's own test set shares with its training set."""
    tested, trained = (np.bincount(groups, side) > 0 for side in (is_test, ~is_test))
    if not (shared := int((tested & trained).sum())):
        return None
    return (
        f"The test set and the training set share {counted(shared, 'value')} of {column!r}, so "
        "the scores will be too good. Move each one's rows to one of the two."
    )
