"""Survival curves and the log-rank test, from counts between times that all sites share."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import Struct
from scipy import special

from fedcore.analytics import catalog, settings
from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.arrays import Floats, Integers, decimal
from fedcore.analytics.catalog import Value, Variable
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.outcomes import UNNAMED, BinaryColumn, binary_column
from fedcore.analytics.results import HIDDEN, OVERALL, StudyResult, figure, p_value
from fedcore.analytics.site_table import SiteTable
from fedcore.data.tables.cells import as_text, value_key
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.settings.checks import number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID_DIGITS = 4
_POWERS = np.arange(-6, 19)
_ROWS_SHOWN = 8


class SurvivalCurve(Struct, frozen=True, kw_only=True, eq=False):
    """A Kaplan-Meier curve, as a step function.

    Each array has an entry for time 0 or the first agreed time, and for each later one at which a
    row ends.
    """

    times: Floats
    values: Floats
    standard_errors: Floats
    """By Greenwood's formula."""
    low: Floats
    high: Floats
    """With `low`, the interval, which is computed on the log-log scale."""
    at_risk: Integers
    rows: int
    known_until: float
    """The last agreed time, if any row goes on beyond it. After it, the curve is NaN."""

    def survival(self, time: float) -> float:
        """The share that has had no event by this time."""
        return self._at(self.values, time, 1.0)

    def standard_error(self, time: float) -> float:
        """The standard error of the survival at this time."""
        return self._at(self.standard_errors, time, 0.0)

    def interval(self, time: float) -> tuple[float, float]:
        """The interval of the survival at this time."""
        return self._at(self.low, time, 1.0), self._at(self.high, time, 1.0)

    @property
    def median(self) -> float:
        """The first time at which the curve is at or below a half, or infinity if there is none."""
        return self._halved(self.values)

    @property
    def median_interval(self) -> tuple[float, float]:
        """The times at which the two ends of the interval reach a half."""
        return self._halved(self.low), self._halved(self.high)

    def _at(self, steps: Floats, time: float, before: float) -> float:
        if np.size(time) != 1:
            raise InvalidInput(
                "Ask for one time in each call. `times` and `values` hold the curve."
            )
        if not time <= self.known_until:
            return math.nan
        return float(np.append(before, steps)[np.searchsorted(self.times, time, "right")])

    def _halved(self, steps: Floats) -> float:
        return float(self.times[steps <= 0.5 + 1e-12].min(initial=math.inf))


class LogRankTest(Struct, frozen=True):
    statistic: float
    degrees_of_freedom: int
    p_value: float


class SurvivalFit(StudyResult, frozen=True, kw_only=True):
    """The result of `KaplanMeier`.

    Its JSON leaves out the whole curves, whose steps are single patients' times.
    """

    overall: SurvivalCurve
    groups: dict[str, SurvivalCurve]
    log_rank: LogRankTest | None
    """The test's `statistic`, `degrees_of_freedom` and `p_value`, or `None` if there is one
    group."""
    time: str
    event: str
    by: str | None
    confidence: float
    min_cell: int
    shown_times: list[float]

    def survival(self, time: float, group: Value | None = None) -> float:
        """The share of all rows, or of one group, that has had no event by this time."""
        return self.curve(group).survival(time)

    def standard_error(self, time: float, group: Value | None = None) -> float:
        """The standard error of `survival`."""
        return self.curve(group).standard_error(time)

    @property
    def median(self) -> float:
        """The median survival time of all rows."""
        return self.overall.median

    def curve(self, group: Value | None = None) -> SurvivalCurve:
        """The curve of all rows, or of one group."""
        by_key = {value_key(label): curve for label, curve in self.groups.items()}
        if group is not None and value_key(as_text(group)) not in by_key:
            known = listed(map(repr, self.groups)) or "none, without by="
            raise InvalidInput(f"There is no group {group!r}. There are {known}.")
        return self.overall if group is None else by_key[value_key(as_text(group))]

    def title(self) -> str:
        return f"Kaplan-Meier estimate of the {self.time} to {self.event}"

    def records(self) -> list[dict[str, Any]]:
        found = []
        for name, curve in self._named().items():
            for time in self.shown_times:
                at_risk = int(np.append(curve.at_risk, 0)[np.searchsorted(curve.times, time)])
                low, high = curve.interval(time)
                found.append(
                    {"group": name, "time": time}
                    | {"at_risk": None if 0 < at_risk < self.min_cell else at_risk}
                    | {"survival": curve.survival(time)}
                    | {"standard_error": curve.standard_error(time), "low": low, "high": high}
                )
        return found

    def cells(self) -> list[list[str]]:
        header = ["Group", self.time, "At risk", "Survival", "SE", f"{100 * self.confidence:g}% CI"]
        rows = [header]
        for group, time, at_risk, value, error, low, high in map(dict.values, self.records()):
            if at_risk != 0:
                own = figure(time, 6, padded=False), figure(at_risk), f"{value:.3f}", f"{error:.3f}"
                rows.append([group, *own, f"{low:.3f} to {high:.3f}"])
        return rows

    def footnotes(self) -> list[str]:
        def shown(time: float) -> str:
            return "not reached" if time == math.inf else figure(time, 6, padded=False)

        medians = (
            f"{name} {shown(curve.median)} ({' to '.join(map(shown, curve.median_interval))})"
            for name, curve in self._named().items()
        )
        notes = [f"Median: {'; '.join(medians)}."]
        if test := self.log_rank:
            notes.append(
                f"Log-rank test: chi-squared {figure(test.statistic)}, df "
                f"{test.degrees_of_freedom}, p {p_value(test.p_value)}."
            )
        if any(each["at_risk"] is None for each in self.records()):
            notes.append(f"{HIDDEN} Fewer than {self.min_cell}.")
        return notes

    def fields(self) -> dict[str, Any]:
        kept = {k: v for k, v in super().fields().items() if k not in ("overall", "groups")}
        return kept | {"medians": {name: curve.median for name, curve in self._named().items()}}

    def plots(self) -> dict[str, "Figure"]:
        from fedcore.analytics import plots

        curves = {
            name: (np.append(0, c.times), *(np.append(1, v) for v in (c.values, c.low, c.high)))
            for name, c in list(self._named().items())[bool(self.groups) :]
        }
        return {"survival": plots.survival(curves, self.title(), self.time)}

    def _named(self) -> dict[str, SurvivalCurve]:
        return {OVERALL: self.overall} | {f"{self.by}={n}": c for n, c in self.groups.items()}


@identifier("KaplanMeier")
class KaplanMeier(Analysis[SurvivalFit], frozen=True):
    """Kaplan-Meier curves and the log-rank test. Its result is a `SurvivalFit`."""

    sends: ClassVar[str] = "counts of events and of censored rows between the agreed times"

    time: str
    """The column with the time of the event, or of the end of follow-up."""
    event: str
    """The column that says whether the event happened."""
    by: str | None = None
    """The column whose categories each get a curve."""
    times: Sequence[float] | None = None
    """The times at which the sites count. A row's time is rounded up to the next of them.

    The default is every whole number if the times are whole and at most 10,000, which is exact, and
    otherwise 10,000 even steps. A step of so fine a curve is one patient's time, so to publish
    less, agree on fewer, such as `range(30, 731, 30)`.
    """
    positive: Sequence[Value] | None = None
    """The values of `event` that mean yes; by default the later of two."""
    confidence: float = 0.95

    def __post_init__(self) -> None:
        settings.as_lists(self, "times", "positive")
        settings.check_columns(*self.reads())
        number("confidence", self.confidence, above=0, below=1)
        if self.times is not None:
            times = [number("Each of times", each, at_least=0) for each in self.times]
            if not times or any(a >= b for a, b in itertools.pairwise(times)):
                raise InvalidInput("times must rise, as in [30, 90, 180, 365].")

    def reads(self) -> list[str]:
        return [self.time, self.event, *settings.given(self.by)]

    def coded(self) -> list[str]:
        return settings.given(self.by)

    @query
    def time_range(self, table: SiteTable) -> dict[str, Any]:
        """Query: whether any time is negative, and which powers of ten the longest is beyond."""
        times = table.numbers(self.time)
        longest = np.nanmax(times, initial=0)
        return {"negative": (times < 0).any(), "beyond": longest > 10.0**_POWERS}

    @query
    def interval_counts(
        self, table: SiteTable, *, times: Floats, event: dict[str, Any], groups: list[str]
    ) -> dict[str, Any]:
        """Query: counts by group, by censored or not, and by agreed time.

        The last group and the last time are for the rows that fit no other.
        """
        time, happened = table.numbers(self.time), BinaryColumn(**event).read(table)
        group = table.codes(self.by, groups) if self.by else np.zeros(table.rows, int)
        complete = ~np.isnan(time + happened) & (group >= 0)
        time, happened, group = time[complete], happened[complete], group[complete]
        table.check_rows(len(time))
        counts = np.zeros((len(groups) + 1, 2, len(times) + 1), np.int64)
        np.add.at(counts, (group, (happened == 1) * 1, np.searchsorted(times, time)), 1)
        return {
            "counts": table.rounded(counts, "a group's events or censored rows"),
            "unnamed": (happened == UNNAMED).any(),
            "between": not np.isin(time, times).all(),
        }

    async def run(self, sites: Consortium) -> SurvivalFit:
        columns = await catalog.variables(sites, self.reads(), self.coded())
        event = await binary_column(sites, columns[self.event], self.positive)
        labels = catalog.named(columns[self.by]) if self.by else {"": ""}
        times = await self._agreed_times(sites, columns[self.time])
        sums = await sites.sum(self.interval_counts, times=times, event=event, groups=list(labels))
        catalog.refuse_unnamed(self.event, int(sums["unnamed"]))
        catalog.refuse_unnamed(self.by or "", int(sums["counts"][-1].sum()))
        counts = {n: c for n, c in zip(labels.values(), sums["counts"], strict=False) if c.any()}
        if not counts or min(each.sum() for each in counts.values()) < sites.min_cell:
            which = f"A group of {self.by!r} has" if self.by and counts else "There are"
            raise NotEstimable(
                f"{which} too few rows with {self.time!r} and {self.event!r} for a curve, at "
                f"min_cell={sites.min_cell}. Merge groups, or lower min_cell."
            )
        if sums["between"] and self.times is None:
            step = f"{times[1]:g}"
            sites.warn(
                "times-rounded", f"Each {self.time!r} is rounded up to a multiple of {step}."
            )
        overall = _curve(times, np.sum(list(counts.values()), 0), self.confidence)
        groups = {n: _curve(times, c, self.confidence) for n, c in counts.items() if self.by}
        return SurvivalFit(
            overall=overall,
            groups=groups,
            log_rank=_log_rank(np.array(list(counts.values()))),
            time=self.time,
            event=event.meaning,
            by=self.by,
            confidence=self.confidence,
            min_cell=sites.min_cell,
            shown_times=times.tolist() if self.times else _round_times(overall.times[-1]),
            rows=overall.rows,
            rows_left_out=sites.rows - overall.rows,
        )

    async def _agreed_times(self, sites: Consortium, column: Variable) -> Floats:
        catalog.refuse_text(column, "times")
        found = await sites.sum(self.time_range)
        if found["negative"]:
            raise InvalidInput(f"{self.time!r} has a negative time. Mend it, or leave it empty.")
        if self.times is not None:
            return np.array(self.times, np.float64)
        top = int(_POWERS[0] + np.count_nonzero(found["beyond"]))
        step = max(top - _GRID_DIGITS, 0) if column.whole else top - _GRID_DIGITS
        return decimal(np.arange(10 ** max(top - step, 0) + 1), step)


def _at_risk(counts: Integers) -> Integers:
    at_risk: Integers = counts.sum(-2)[..., ::-1].cumsum(-1)[..., ::-1]
    return at_risk[..., :-1]


def _curve(times: Floats, counts: Integers, confidence: float) -> SurvivalCurve:
    kept, goes_on = counts[:, :-1].sum(0) > 0, bool(counts[:, -1].any())
    kept[0], kept[-1] = True, kept[-1] or goes_on
    at_risk, events = _at_risk(counts)[kept], counts[1, :-1][kept]
    values: Floats = np.cumprod(1 - events / at_risk)
    variance = np.cumsum(events / at_risk / np.maximum(at_risk - events, 1))
    inside = (values > 0) & (values < 1)
    reach = special.ndtri((1 + confidence) / 2) * np.sqrt(variance) * inside
    power = np.exp(reach / -np.log(np.where(inside, values, 0.5)))
    return SurvivalCurve(
        times=times[kept],
        values=values,
        standard_errors=values * np.sqrt(variance),
        low=values**power,
        high=values ** (1 / power),
        at_risk=at_risk,
        rows=int(counts.sum()),
        known_until=float(times[-1]) if goes_on else math.inf,
    )


def _log_rank(counts: Integers) -> LogRankTest | None:
    """None if there is one group, or no event to tell the groups apart by."""
    when = counts[:, 1, :-1].any(0)
    events, at_risk = counts[:, 1, :-1][:, when], _at_risk(counts)[:, when]
    total, deaths = at_risk.sum(0), events.sum(0)
    share = at_risk / total
    weighted = share * deaths * (total - deaths) / np.maximum(total - 1, 1)
    variance = (np.diag(weighted.sum(1)) - weighted @ share.T)[1:, 1:]
    if len(counts) < 2 or not (free := int(np.linalg.matrix_rank(variance, 1e-10))):
        return None
    excess = (events - share * deaths).sum(1)[1:]
    statistic = float(excess @ np.linalg.pinv(variance, hermitian=True) @ excess)
    return LogRankTest(statistic, free, float(special.chdtrc(free, statistic)))


def _round_times(last: float) -> list[float]:
    power = math.floor(math.log10(last / _ROWS_SHOWN)) if last else 0
    step = next(each for each in (1, 2, 5, 10) if last <= 1.5 * _ROWS_SHOWN * each * 10.0**power)
    times = decimal(step * np.arange(2 * _ROWS_SHOWN), power)
    return list(times[times <= last].tolist())
