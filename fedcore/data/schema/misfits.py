"""Where a site's values do not fit the run's columns. These sentences stay at the site."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from msgspec import Struct

from fedcore.data.features import Category, Feature, Number
from fedcore.data.inputs import Columns
from fedcore.data.normalizers import CDF, MinMax, Normalizer, ZScore
from fedcore.data.schema.mapping import MappedColumns, scale_of_range
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.table import Table
from fedcore.data.wording import counted, listed

_FAR = 5
"""In standard deviations of the run's scale."""
_OFF_CENTRE = 2
"""In the site's own standard deviations."""
_ENOUGH_FOR_A_MEAN = 10
_CONVERT = "If the unit differs, convert it with `multiply` and `add` under [data.columns]."


class MatchedTable(Struct, frozen=True):
    table: Table
    """Under the run's names."""
    left_out: set[str]
    """The keys of the columns that are empty on purpose."""
    misfits: list[str]

    @classmethod
    def of(cls, inputs: Columns, table: Table) -> "MatchedTable":
        problems: list[str] = []
        if isinstance(inputs, MappedColumns):
            (matched, left_out), ranges = inputs.translate(table, problems), inputs.ranges
        else:
            matched, left_out, ranges = inputs.match(table), set(), {}
        read = [each for each in inputs.features if name_key(each.column) not in left_out]
        problems += _misfits(read, matched, ranges)
        return cls(matched, left_out, [f"{table.origin.source}: {each}" for each in problems])


def _misfits(
    features: Collection[Feature], table: Table, ranges: Mapping[str, tuple[float, float]]
) -> Iterator[str]:
    empty = []
    for feature in features:
        name, column = feature.column, table.columns[name_key(feature.column)]
        if isinstance(feature, Number):
            values = column.numbers[~np.isnan(column.numbers)]
            filled = len(values) > 0
            # The middle of a range is no mean, and what lies outside it is already counted.
            by_range = name in ranges and feature.normalizer == scale_of_range(*ranges[name])
            if filled and not by_range:
                yield from _far_values(feature, values)
        else:
            keys = column.keys_by(feature.match) if isinstance(feature, Category) else column.keys
            counts = keys.counts(keys.filled)
            filled = bool(counts)
            if isinstance(feature, Category):
                yield from _unknown_categories(feature, counts, len(table))
        if not filled:
            empty.append(repr(name))
    if empty:
        yield (
            f"{listed(empty, 30)}: empty in all {counted(len(table), 'row')}. If that is as it "
            "should be, set absent = true under [data.columns]."
        )


def _unknown_categories(feature: Category, counts: Counter[str], rows: int) -> Iterator[str]:
    known = set(feature.values)
    if unknown := [(key, count) for key, count in counts.most_common() if key not in known]:
        shown = listed(f"{key[:40]!r} ({count:,})" for key, count in unknown)
        yield (
            f"{feature.column!r} has an unknown category in {sum(n for _, n in unknown):,} of "
            f"{counted(rows, 'row')}: {shown}. Each counts as missing. The run knows "
            f"{listed(map(repr, feature.values))}; map yours with `recode` under [data.columns]."
        )


def _far_values(feature: Number, values: np.ndarray) -> Iterator[str]:
    if (scale := _as_zscore(feature.normalizer, feature.fill)) is None:
        return
    theirs = f"the run's scale (mean {scale.mean:.4g}, deviation {scale.deviation:.4g})"
    mean, deviation = float(values.mean()), float(values.std())
    if far := int((np.abs(scale(values)) > _FAR).sum()):
        yield (
            f"{feature.column!r} has {counted(far, 'value')} of {len(values):,} far from {theirs}; "
            f"the mean here is {mean:.4g}. {_CONVERT}"
        )
    # A site in another unit widens the pooled scale so much that none of its values is far.
    elif len(values) >= _ENOUGH_FOR_A_MEAN and 0 < _OFF_CENTRE * deviation < abs(mean - scale.mean):
        yield (
            f"The {len(values):,} values of {feature.column!r} (mean {mean:.4g}, deviation "
            f"{deviation:.4g}) are far from {theirs}. This site or another may use another unit. "
            f"{_CONVERT}"
        )


def _as_zscore(normalizer: Normalizer, mean: float) -> ZScore | None:
    """None for a column that is not normalized. Fitted values span about four deviations."""
    match normalizer:
        case ZScore():
            return None if normalizer == ZScore() else normalizer
        case MinMax():
            return ZScore(mean, normalizer.span / 4)
        case CDF():
            return ZScore(mean, (normalizer.values[-1] - normalizer.values[0]) / 4 or 1.0)
