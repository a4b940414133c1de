"""Table 1: counts, means, deviations, quantiles and categories, overall, by group and by site.

A site's arrays have a row for all its rows, and then one for each group. What its policy holds back
is sent as 0 with a flag, and a pooled figure that would lack it is suppressed.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from fedcore.analytics import arrays, catalog, quantiles, settings, suppression
from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.arrays import Flags, Floats, Integers, Sums
from fedcore.analytics.catalog import Variable
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.quantiles import QuantileSearch
from fedcore.analytics.results import MISSING, OTHER
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.table_one import Description, summaries
from fedcore.data.tables.cells import name_key
from fedcore.data.wording import listed
from fedcore.formats import identifier
from fedcore.settings.checks import number


class _SiteStrata(Struct, frozen=True):
    """A site's rows by group."""

    members: list[Any]
    sizes: Integers
    held: Flags
    least: int

    def numbers(self, values: Floats) -> tuple[list[Floats], Integers, Integers, Flags]:
        """Each stratum's sorted values, their count, the unusual ones, and what is held back."""
        own = [np.sort((each := values[rows])[~np.isnan(each)]) for rows in self.members]
        counts = np.array([len(each) for each in own])
        unusual = counts - [np.unique_counts(each).counts.max(initial=0) for each in own]
        held = suppression.hidden_means(counts, unusual, self.held[1:], self.least)
        kept = [each[:0] if hide else each for each, hide in zip(own, held, strict=True)]
        return kept, counts * ~self.held, unusual * ~held, held


@identifier("Describe")
class Describe(Analysis[Description], frozen=True):
    """Table 1: counts, means, quantiles and categories, overall, by group and by site.

    The result is a `Description`. A date counts as a number of days. Text with over 100 values, or
    with nearly one for each row, is only counted. Quantiles come from counts in shared bins: those
    of whole numbers are exact, and others are at most 1% of the overall interquartile range too
    low. There is no minimum or maximum.

    The study's `min_cell` suppresses:

    - a count from 1 to `min_cell - 1`, and further cells until the totals no longer give it away;
    - a group or a site with that few rows, and the next smallest one;
    - the mean of that few rows, or of a column in which that few differ from the rest, and with it
      the mean of another group or site;
    - a quantile with fewer than half of `min_cell` rows beyond it.

    Counts of missing values and the names of rare categories are not suppressed. The protection
    holds within one table: two studies of nearly the same rows can still be subtracted.
    """

    sends: ClassVar[str] = "counts, sums, sums of squares and counts in shared bins, for each group"

    columns: Sequence[str] | None = None
    """The columns to describe; by default all."""
    by: str | None = None
    """The column whose categories are the groups."""
    categorical: Sequence[str] = ()
    """Columns whose numbers are codes, to be counted. Do name them, since the mean and deviation of
    three codes give away their counts."""
    by_site: bool | None = None
    """Whether each site has a column of figures. By default it has, unless the study has secure
    aggregation."""
    quantiles: Sequence[float] = ()
    """Quantiles to show besides the quartiles, such as 0.05."""

    def __post_init__(self) -> None:
        settings.as_lists(self, "columns", "categorical", "quantiles")
        settings.check_columns(*self.reads() or settings.given(self.by))
        if self.columns is not None:
            settings.check_among("A column in categorical", self.categorical, self.reads() or ())
        for share in self.quantiles:
            number("Each of quantiles", share, above=0, below=1)

    def reads(self) -> list[str] | None:
        if self.columns is None:
            return None
        return [*self.columns, *(n for n in settings.given(self.by) if n not in self.columns)]

    def coded(self) -> list[str]:
        return [*self.categorical, *settings.given(self.by)]

    @query
    def tallies(
        self,
        table: SiteTable,
        *,
        groups: list[str],
        categories: dict[str, list[str]],
        centres: dict[str, float],
    ) -> dict[str, Any]:
        """Query: for each group, the counts of categories, and the sums and squares of numbers."""
        strata = self._strata(table, groups)
        found: dict[str, Any] = {"rows": strata.sizes * ~strata.held, "held": strata.held}
        for name, keys in categories.items():
            codes = table.codes(name, keys) + 1
            counts = np.array(
                [np.bincount(codes[r], minlength=len(keys) + 2) for r in strata.members]
            )
            held = suppression.hidden_counts(counts[:, 1:], strata.held[1:], strata.least)
            found[f"count/{name}"] = counts[:, 1:].sum(1) * ~strata.held
            found[f"counts/{name}"], found[f"held/{name}"] = counts[:, 1:] * ~held, held
        for name, centre in centres.items():
            values, found[f"count/{name}"], _, held = strata.numbers(table.numbers(name))
            found[f"sum/{name}"] = [(each - centre).sum() for each in values]
            found[f"squares/{name}"] = [np.square(each - centre).sum() for each in values]
            found[f"held/{name}"] = held
        return arrays.as_sums(found)

    @query
    def ranks(self, table: SiteTable, *, groups: list[str], edges: dict[str, Floats]) -> Sums:
        """Query: for each group, how many values lie under each edge of the shared bins."""
        found = {}
        for name, wanted in edges.items():
            values, below = self._sorted(table, groups, name)[0], []
            for own, at in zip(values, wanted, strict=True):
                counts = np.diff(np.searchsorted(own, at), prepend=0, append=len(own))
                below.append(table.rounded(counts, repr(name)).cumsum(-1)[..., :-1])
            found[name] = np.array(below)
        return found

    @query
    def own_quantiles(self, table: SiteTable, *, groups: list[str], powers: dict[str, int]) -> Sums:
        """Query, with `by_site`: the site's own quantiles, rounded down to the shared bins."""
        found = {}
        for name, power in powers.items():
            (values, *_), _, unusual, _ = self._sorted(table, groups, name)
            count = np.array([len(values)])
            at = np.append(values, np.nan)[quantiles.ranks(count, self._shares)]
            own = quantiles.between(quantiles.rounded_down(at, power), count, self._shares)
            shown = suppression.shown_quantiles(count, self._shares, table.min_cell)
            found[name] = np.append(unusual[0], np.where(shown, own, np.nan))
        return found

    async def run(self, sites: Consortium) -> Description:
        found = await catalog.variables(sites, self.reads(), self.coded())
        if sites.rows < sites.min_cell:
            raise NotEstimable(f"The sites have fewer rows than min_cell={sites.min_cell}.")
        by = next((v for v in found.values() if name_key(v.name) == name_key(self.by or "")), None)
        labels = catalog.named(by) if by else {}
        columns = [each for each in found.values() if each is not by]
        if unnamed := [repr(each.name) for each in columns if each.identifying]:
            sites.warn(
                "column-not-described",
                f"Only counted, since there are too many different values in: {listed(unnamed)}.",
            )
        by_site = settings.shows_sites(self.by_site, sites)
        figures = await self._figures(sites, columns, list(labels), by_site)
        if held := [repr(each.name) for each in columns if figures[f"held/{each.name}"].any()]:
            sites.warn(
                "cells-held-back",
                f"By their min_cell, sites held back figures of {listed(held)}. Pooled figures "
                "need none held back if the sites require SecureAggregation, and by_site is off.",
            )
        names = [*labels.values(), OTHER, MISSING] if by else [""]
        groups, terms = np.arange(1, len(names) + 1), (self._shares, sites.min_cell)
        overall, *grouped = summaries(figures, columns, groups, *terms)
        places = np.arange(len(names) + 1, len(figures["rows"]))
        at_sites = summaries(figures, columns, places, *terms)[1:] if by_site else []
        occupied = figures["rows"][groups] + figures["held"][groups] > 0
        named = dict(itertools.compress(zip(names, grouped, strict=True), occupied))
        return Description(
            columns=overall.columns,
            by=self.by,
            groups=named if by else {},
            by_site=dict(zip(sites.names, at_sites, strict=False)),
            min_cell=sites.min_cell,
            rows=sites.rows,
        )

    @property
    def _shares(self) -> list[float]:
        return sorted({0.25, 0.5, 0.75, *map(float, self.quantiles)})

    def _strata(self, table: SiteTable, groups: list[str]) -> _SiteStrata:
        members: list[Any] = [np.arange(table.rows)] * 2
        if self.by:
            codes = table.codes(self.by, groups)
            members[1:] = [np.flatnonzero(codes == code) for code in (*range(len(groups) + 1), -1)]
        sizes = np.array([len(rows) for rows in members])
        held = np.append(False, suppression.hidden_in_line(sizes[1:], table.min_cell))
        return _SiteStrata(members, sizes, held, table.min_cell)

    def _sorted(self, table: SiteTable, groups: list[str], name: str) -> Any:
        if (key := ("sorted", name, tuple(groups), table.min_cell)) not in table.cache:
            table.cache[key] = self._strata(table, groups).numbers(table.numbers(name))
        return table.cache[key]

    async def _figures(
        self, sites: Consortium, columns: Sequence[Variable], groups: list[str], by_site: bool
    ) -> Sums:
        """Each array has a row for all rows, for each group, and then for each site."""
        categories = {c.name: c.keys for c in columns if c.categorical}
        numbers = {each.name: each for each in columns if each.name not in categories}

        async def tallied(centres: Mapping[str, float]) -> Sums:
            asked = {"groups": groups, "categories": categories, "centres": centres}
            if not by_site:
                return await sites.sum(self.tallies, **asked)
            # A masked sum, less the other sites' own figures, would show what a site holds back.
            each = list((await sites.gather(self.tallies, dict[str, Any], **asked)).values())
            stacked = {key: np.array([own[key] for own in each]) for key in each[0]}
            return {key: np.concatenate([a.sum(0), a[:, 0]]) for key, a in stacked.items()}

        figures = await tallied(dict.fromkeys(numbers, 0.0))
        centres = {n: figures[f"sum/{n}"][0] / max(figures[f"count/{n}"][0], 1) for n in numbers}
        figures = await tallied(centres) if numbers else figures
        pooled, searches = len(figures["rows"]) - by_site * len(sites.names), {}
        for name, column in numbers.items():
            counts, sums = figures[f"count/{name}"], figures[f"sum/{name}"]
            shift = sums / np.where(counts > 0, counts, np.nan)
            squares = _difference(figures[f"squares/{name}"], sums * shift)
            mean = figures[f"mean/{name}"] = _difference(shift, -centres[name])
            figures[f"std/{name}"] = np.sqrt(
                squares.clip(0) / np.where(counts > 1, counts - 1, np.nan)
            )
            centre, spread = np.nan_to_num([mean[0], figures[f"std/{name}"][0]]).tolist()
            searches[name] = QuantileSearch(
                counts[:pooled], self._shares, centre, spread, column.whole
            )
        while edges := {name: each.edges() for name, each in searches.items() if not each.done}:
            for name, below in (await sites.sum(self.ranks, groups=groups, edges=edges)).items():
                searches[name].narrow(below)
        own: Mapping[Any, Any] = {}
        if by_site and numbers:
            powers = {name: each.power for name, each in searches.items()}
            own = await sites.gather(
                self.own_quantiles, dict[str, Any], groups=groups, powers=powers
            )
        for name, search in searches.items():
            together = np.column_stack([search.unusual, search.values()])
            rows = np.vstack([together, *(each[name] for each in own.values())])
            figures[f"unusual/{name}"], figures[f"quantiles/{name}"] = rows[:, 0], rows[:, 1:]
        return figures


def _difference(one: Floats, other: Any) -> Floats:
    """Zero where it is only rounding, as for a site whose values are all the same."""
    return np.where(np.abs(one - other) <= 1e-13 * np.abs(one), 0.0, one - other)
