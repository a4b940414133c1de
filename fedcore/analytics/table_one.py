"""The result of `Describe`, and its layout as a paper's first table."""

from typing import Any

from msgspec import Struct

from fedcore.analytics.results import HIDDEN, OVERALL, StudyResult, figure
from fedcore.clients import ClientId

_INDENT = "\u2003"


class ColumnSummary(Struct, frozen=True, kw_only=True):
    """None is suppressed, and NaN has no rows to rest on."""

    count: int | None
    missing: int | None
    mean: float | None = None
    std: float | None = None
    """With n - 1."""
    quantiles: dict[float, float | None] = {}
    """For numbers."""
    counts: dict[str, int | None] = {}
    """For categories."""

    @property
    def median(self) -> float | None:
        return self.quantiles.get(0.5)


class Stratum(Struct, frozen=True):
    rows: int | None
    columns: dict[str, ColumnSummary]


class Description(StudyResult, frozen=True, kw_only=True):
    columns: dict[str, ColumnSummary]
    by: str | None
    groups: dict[str, Stratum]
    by_site: dict[ClientId, Stratum]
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
