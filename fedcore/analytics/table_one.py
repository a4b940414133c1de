"""The result of `Describe`: which of its figures are shown, and their layout for a paper."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from fedcore.analytics import suppression
from fedcore.analytics.arrays import Flags, Integers, Sums
from fedcore.analytics.catalog import Variable
from fedcore.analytics.results import HIDDEN, OTHER, OVERALL, StudyResult, figure
from fedcore.clients import ClientId

_INDENT = "\u2003"


class ColumnSummary(Struct, frozen=True, kw_only=True):
    """The figures of one column, in all rows or in those of one group or site.

    A figure is `None` if it is suppressed, and NaN if there are no rows to compute it from.
    """

    count: int | None
    """The rows that have a value."""
    missing: int | None
    mean: float | None = None
    std: float | None = None
    """The sample standard deviation, with n - 1."""
    quantiles: dict[float, float | None] = {}
    """For a column of numbers, the value at each share, such as 0.25."""
    counts: dict[str, int | None] = {}
    """For a column of categories, the rows of each."""

    @property
    def median(self) -> float | None:
        """The quantile at 0.5."""
        return self.quantiles.get(0.5)


class Stratum(Struct, frozen=True):
    rows: int | None
    columns: dict[str, ColumnSummary]


class Description(StudyResult, frozen=True, kw_only=True):
    """The result of `Describe`. Its table shows a suppressed figure as †."""

    columns: dict[str, ColumnSummary]
    """Each column's figures in all rows."""
    by: str | None
    groups: dict[str, Stratum]
    """For each category of `by`, its `rows` and its `columns`."""
    by_site: dict[ClientId, Stratum]
    """For each site, its `rows` and its `columns`."""
    min_cell: int

    def title(self) -> str:
        return "Characteristics of the rows" + f", by {self.by}" * bool(self.by)

    def records(self) -> list[dict[str, Any]]:
        found = []
        for label, stratum in self._strata():
            figures: list[tuple[str, str, str, Any]] = [("", "rows", "", stratum.rows)]
            for name, own in stratum.columns.items():
                fields = ("count", "missing", *(("mean", "std") if own.quantiles else ()))
                figures += [(name, field, "", getattr(own, field)) for field in fields]
                figures += [(name, f"quantile {q:g}", "", v) for q, v in own.quantiles.items()]
                figures += [(name, "count", category, n) for category, n in own.counts.items()]
            keys = ("stratum", "column", "statistic", "category", "value", "suppressed")
            found += [dict(zip(keys, (label, *f, f[-1] is None), strict=True)) for f in figures]
        return found

    def cells(self) -> list[list[str]]:
        labels, strata = zip(*self._strata(), strict=True)
        rows = [["", *labels], ["Rows", *(figure(each.rows) for each in strata)]]
        for name, overall in self.columns.items():
            own = [each.columns[name] for each in strata]
            if overall.quantiles:
                rows.append([f"{name}, mean (SD)", *map(_mean, own)])
                rows.append([f"{_INDENT}median (IQR)", *map(_median, own)])
                for share in sorted(overall.quantiles.keys() - {0.25, 0.5, 0.75}):
                    values = (figure(each.quantiles[share], 6, padded=False) for each in own)
                    rows.append([f"{_INDENT}quantile {share:g}", *values])
            elif overall.counts:
                rows.append([f"{name}, n (%)", *[""] * len(own)])
            else:
                rows.append([f"{name}, n", *(figure(each.count) for each in own)])
            rows += [[_INDENT + c, *(_share(each, c) for each in own)] for c in overall.counts]
            if overall.missing != 0:
                rows.append([f"{_INDENT}missing", *(figure(each.missing) for each in own)])
        return rows

    def footnotes(self) -> list[str]:
        notes = ["Percentages are of the rows that have a value."] * any(
            each.counts for each in self.columns.values()
        )
        if any(HIDDEN in cell for row in self.cells()[1:] for cell in row[1:]):
            notes.append(
                f"{HIDDEN} Suppressed: it rests on too few rows (min_cell={self.min_cell}), or "
                "would give away a figure that does."
            )
        return notes

    def _strata(self) -> list[tuple[str, Stratum]]:
        return [
            (OVERALL, Stratum(self.rows, self.columns)),
            *((f"{self.by}={label}", each) for label, each in self.groups.items()),
            *((f"Site {name}", each) for name, each in self.by_site.items()),
        ]


def summaries(
    figures: Sums,
    columns: Sequence[Variable],
    strata: Integers,
    shares: Sequence[float],
    least: int,
) -> list[Stratum]:
    """Of all rows, and then of these strata, which share them out; with small cells suppressed."""
    own = {key: array[np.append(0, strata)] for key, array in figures.items()}
    hidden = np.append(False, suppression.hidden_in_line(own["rows"][1:], least))
    hidden |= own["held"] > 0
    found = [
        Stratum(None if hide else int(n), {}) for n, hide in zip(own["rows"], hidden, strict=True)
    ]
    for column in columns:
        name = column.name
        counts, held = own[f"count/{name}"], own[f"held/{name}"] > 0
        if f"counts/{name}" in own:
            details = _category_details(column, own[f"counts/{name}"], held, hidden, least)
        else:
            held |= suppression.hidden_means(counts, own[f"unusual/{name}"], hidden[1:], least)
            details = _number_details(name, own, held, shares, least)
        for stratum, count, more in zip(found, counts.tolist(), details, strict=True):
            known = (None, None) if stratum.rows is None else (count, stratum.rows - count)
            stratum.columns[name] = ColumnSummary(count=known[0], missing=known[1], **more)
    return found


def _number_details(
    name: str, own: Sums, hidden: Flags, shares: Sequence[float], least: int
) -> list[Any]:
    counts, values = own[f"count/{name}"], own[f"quantiles/{name}"]
    shown = (
        suppression.shown_quantiles(counts, shares, least) & ~np.isnan(values) & ~hidden[:, None]
    )
    details = []
    for place, count in enumerate(counts):
        blank = None if count or hidden[place] else math.nan
        moments = {
            k: None if hidden[place] else float(own[f"{k}/{name}"][place]) for k in ("mean", "std")
        }
        each = zip(shares, values[place].tolist(), shown[place], strict=True)
        details.append(moments | {"quantiles": {q: v if s else blank for q, v, s in each}})
    return details


def _category_details(
    column: Variable, counts: Integers, held: Flags, hidden_strata: Flags, least: int
) -> list[Any]:
    if column.categories is None:
        return [{}] * len(counts)
    labels = [*column.categories.values(), *[OTHER] * bool(counts[0, -1] or held[0, -1])]
    counts, held = counts[:, : len(labels)], held[:, : len(labels)]
    hidden = held | suppression.hidden_counts(counts, hidden_strata[1:], least)
    return [
        {
            "counts": {
                label: None if hide else n for label, n, hide in zip(labels, *row, strict=True)
            }
        }
        for row in zip(counts.tolist(), hidden, strict=True)
    ]


def _mean(own: ColumnSummary) -> str:
    if own.mean is None or not own.count:
        return figure(own.mean)
    return f"{figure(own.mean)} ({figure(own.std, 3)})"


def _median(own: ColumnSummary) -> str:
    if own.median is None or not own.count:
        return figure(own.median)
    low, median, high = (figure(own.quantiles[q], 6, padded=False) for q in (0.25, 0.5, 0.75))
    return f"{median} ({low} to {high})"


def _share(own: ColumnSummary, category: str) -> str:
    count = own.counts[category]
    if count is None or not own.count:
        return figure(count)
    return f"{count:,} ({100 * count / own.count:.1f})"
