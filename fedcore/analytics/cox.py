"""Cox's proportional hazards, with Efron's rule for ties.

A likelihood takes two steps: sums for each event time give the hazard there, and with those hazards
each row adds to the gradient and the Hessian. In a model that is stratified by site, each site
takes both steps on its own event times, and sends only the outcome.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fedcore.analytics import catalog, newton, settings, value_search
from fedcore.analytics.analysis import query
from fedcore.analytics.arrays import Floats, Sums
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import Likelihood, NotEstimable
from fedcore.analytics.outcomes import binary_column
from fedcore.analytics.regression import Design, ModelRows, Regression, RegressionFit, estimates
from fedcore.analytics.site_table import SiteTable
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.formats import identifier

_MOST_TIMES = 20_000
_LARGEST_LOG_RISK = 70.0


class CoxFit(RegressionFit, frozen=True, kw_only=True):
    """The result of `Cox`. Its `ratios` are hazard ratios."""

    events: int
    stratified: bool
    log_likelihood: float

    def footnotes(self) -> list[str]:
        baseline = "Each site has its own" if self.stratified else "All sites share one"
        return [*super().footnotes(), f"{counted(self.events, 'event')}. {baseline} baseline."]


class _Hazards(Struct, frozen=True):
    """What the sums for each event time give."""

    at_risk: Floats
    """The hazard of a row that is at risk at that time, over its own relative risk."""
    spared: Floats
    """The part of it that a row with an event at that time does not bear."""
    log_risk: float
    mean_products: Floats


@identifier("Cox")
class Cox(Regression[CoxFit], frozen=True):
    """Cox's proportional hazards regression, with Efron's rule for ties. Its result is a `CoxFit`.

    The terms, the errors and the limits are as for `GLM`.
    """

    sends: ClassVar[str] = "counts, a gradient and a Hessian; unless stratified, sums by event time"

    time: str
    """The column with the time of the event, or of the end of follow-up. This, `event` and
    `predictors` are the first three arguments."""
    event: str
    """The column that says whether the event happened."""
    predictors: Sequence[str]
    """The columns that explain the hazard."""
    stratified: bool = True
    """Whether each site has its own baseline hazard, and sends only a gradient and a Hessian.

    One shared baseline needs sums for each event time. Where a time has one event, those are that
    patient's values, **even under secure aggregation**, so a site with a `min_cell` declines.
    """

    def __post_init__(self) -> None:
        settings.as_lists(self, "predictors")
        self._check_settings(self.predictors)
        if not self.predictors:
            raise InvalidInput("Cox needs predictors. For a curve alone, use KaplanMeier.")

    def reads(self) -> list[str]:
        return [self.time, self.event, *self.predictors]

    @query
    def negative_times(self, table: SiteTable) -> dict[str, Any]:
        """Query: whether any time is negative."""
        return {"any": (table.numbers(self.time) < 0).any()}

    @query
    def site_likelihood(self, table: SiteTable, *, design: Any, point: Floats) -> dict[str, Any]:
        """Query, if stratified: the site's log-likelihood, gradient and Hessian at a point."""
        rows = self._rows_at(table, design)
        times = np.unique(rows.numbers[0][rows.binary == 1])
        hazards = _hazards(_time_sums(rows, point, times))
        return _joined(_row_sums(rows, point, times, hazards.at_risk, hazards.spared), hazards)

    @query
    def event_time_counts(
        self, table: SiteTable, *, design: Any, starts: NDArray[Any], shift: int
    ) -> dict[str, Any]:
        """Query, if not stratified: counts of event times in ranges, to find those times."""
        rows = self._unstratified_rows(table, design)
        patterns = value_search.sorted_patterns(rows.numbers[0][rows.binary == 1])
        return {"counts": value_search.count_ranges(patterns, starts, shift)}

    @query
    def event_time_sums(
        self, table: SiteTable, *, design: Any, point: Floats, times: Floats
    ) -> dict[str, Any]:
        """Query, if not stratified: for each event time, its events and sums of the predictors."""
        return _time_sums(self._unstratified_rows(table, design), point, times)

    @query
    def shared_likelihood(self, table: SiteTable, *, design: Any, **arguments: Any) -> Sums:
        """Query, if not stratified: the site's share of the likelihood and its derivatives."""
        return _row_sums(self._unstratified_rows(table, design), **arguments)

    async def run(self, sites: Consortium) -> CoxFit:
        columns = await self._columns_of(sites)
        catalog.refuse_text(columns[self.time], "times")
        if (await sites.sum(self.negative_times))["any"]:
            raise InvalidInput(f"{self.time!r} has a negative time. Mend it, or leave it empty.")
        event = await binary_column(sites, columns[self.event], self.positive)
        pooled = await self._agree(sites, [columns[n] for n in self.predictors], [self.time], event)
        design, terms = pooled.design, pooled.terms
        if pooled.positives <= len(terms):
            raise NotEstimable(
                f"Too few complete rows have {event.meaning} for the coefficients of "
                f"{listed(map(repr, terms))}. Use fewer predictors, or check positive."
            )
        times = None if self.stratified else await self._event_times(sites, design)

        async def evaluate(point: Floats) -> Likelihood:
            at = {"design": design, "point": point}
            if times is None:
                sums = await sites.sum(self.site_likelihood, **at)
            else:
                hazards = _hazards(await sites.sum(self.event_time_sums, **at, times=times))
                at |= {"times": times, "at_risk": hazards.at_risk, "spared": hazards.spared}
                sums = _joined(await sites.sum(self.shared_likelihood, **at), hazards)
            sites.log("log_likelihood", value := float(sums["value"]))
            return Likelihood(value, sums["gradient"], sums["information"], bool(sums["overflows"]))

        best = await newton.maximize(
            evaluate,
            np.zeros(len(terms)),
            terms,
            outcome=self.event,
            max_iterations=self.max_iterations,
            within="within any site, and each site has a baseline of its own" * self.stratified,
        )
        scale = np.array(design.scale)
        covariance = best.covariance / np.outer(scale, scale)
        return CoxFit(
            **estimates(terms, best.point / scale, covariance, self.confidence),
            model=f"Cox regression of the {self.time} to {event.meaning}",
            ratio_name="hazard ratio",
            references=pooled.references,
            events=pooled.positives,
            stratified=self.stratified,
            log_likelihood=best.value,
            iterations=best.iterations,
            rows=pooled.rows,
            rows_left_out=sites.rows - pooled.rows,
        )

    async def _event_times(self, sites: Consortium, design: Design) -> Floats:
        async def count(starts: list[NDArray[Any]], shift: int) -> NDArray[Any]:
            arguments = {"design": design, "starts": starts[0], "shift": shift}
            return (await sites.sum(self.event_time_counts, **arguments))["counts"]

        ((times, complete),) = await value_search.search(count, 1, np.float64, _MOST_TIMES)
        if not complete:
            raise InvalidInput(
                f"{self.time!r} has over {_MOST_TIMES:,} event times, too many for one shared "
                "baseline. Round the times, or keep stratified=True."
            )
        sites.warn(
            "event-times-shared",
            "With stratified=False the sites sent sums for each event time. Where a time has one "
            "event, those are that patient's values, with or without secure aggregation.",
        )
        return times.astype(np.float64)

    def _unstratified_rows(self, table: SiteTable, design: Any) -> ModelRows:
        if self.stratified or table.limits.min_cell > 1:
            raise PolicyRefused(
                "min_cell", "sums for each event time show single patients. Stratify by site."
            )
        return self._rows_at(table, design)


def _risks(rows: ModelRows, point: Floats) -> Floats:
    risks: Floats = np.exp((rows.x @ point).clip(-_LARGEST_LOG_RISK, _LARGEST_LOG_RISK))
    return risks


def _time_sums(rows: ModelRows, point: Floats, times: Floats) -> Sums:
    """For each time: its events, and the risk and the risk times x of the rows whose last event
    time it is, and of those among them that have the event."""
    last, event = np.searchsorted(times, rows.numbers[0], "right"), rows.binary == 1
    weighted = np.column_stack([np.ones(len(last)), rows.x]) * _risks(rows, point)[:, None]

    def by_time(chosen: Any) -> Floats:
        sums = [np.bincount(last[chosen], each[chosen], len(times) + 1) for each in weighted.T]
        return np.array(sums, np.float64).T[1:]

    events = np.bincount(last[event], minlength=len(times) + 1)[1:]
    return {"events": events, "leaving": by_time(...), "tied": by_time(event)}


def _hazards(sums: Sums) -> _Hazards:
    events = sums["events"]
    time = np.repeat(np.arange(len(events)), events)
    share = (np.arange(len(time)) - (events.cumsum() - events)[time]) / events[time]
    at_risk = sums["leaving"][::-1].cumsum(0)[::-1][time] - share[:, None] * sums["tied"][time]
    risk, means = at_risk[:, 0], at_risk[:, 1:] / at_risk[:, :1]
    return _Hazards(
        at_risk=np.bincount(time, 1 / risk, len(events)).astype(np.float64),
        spared=np.bincount(time, share / risk, len(events)).astype(np.float64),
        log_risk=float(np.log(risk).sum()),
        mean_products=means.T @ means,
    )


def _row_sums(
    rows: ModelRows, point: Floats, times: Floats, at_risk: Floats, spared: Floats
) -> dict[str, Any]:
    last, event = np.searchsorted(times, rows.numbers[0], "right"), rows.binary == 1
    hazard = np.append(0, at_risk.cumsum())[last] - event * np.append(0, spared)[last]
    expected, linear = _risks(rows, point) * hazard, rows.x @ point
    return {
        "value": linear[event].clip(-_LARGEST_LOG_RISK, _LARGEST_LOG_RISK).sum(),
        "gradient": (event - expected) @ rows.x,
        "information": (rows.x.T * expected) @ rows.x,
        "overflows": (np.abs(linear[event]) > _LARGEST_LOG_RISK).any(),
    }


def _joined(sums: Sums, hazards: _Hazards) -> Sums:
    return sums | {
        "value": sums["value"] - hazards.log_risk,
        "information": sums["information"] - hazards.mean_products,
    }
