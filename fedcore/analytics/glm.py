"""Generalized linear models with their canonical links: Gaussian, logistic and Poisson."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import structs
from scipy import special

from fedcore.analytics import catalog, newton, settings
from fedcore.analytics.analysis import query
from fedcore.analytics.arrays import Floats
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import Likelihood, NotEstimable
from fedcore.analytics.outcomes import binary_column
from fedcore.analytics.regression import INTERCEPT, ModelRows, Regression, RegressionFit, estimates
from fedcore.analytics.results import figure
from fedcore.analytics.site_table import SiteTable
from fedcore.errors import InvalidInput
from fedcore.formats import identifier

_FAMILIES = {
    "gaussian": ("Linear", None),
    "binomial": ("Logistic", "odds ratio"),
    "poisson": ("Poisson", "rate ratio"),
}
_SYNONYMS = {"logistic": "binomial", "linear": "gaussian", "normal": "gaussian"}
_LARGEST_LOG_RATE = 60.0
_OVERDISPERSED = 2.0


class GLMFit(RegressionFit, frozen=True, kw_only=True):
    """The result of `GLM`."""

    family: str
    deviance: float
    dispersion: float
    """Pearson's estimate. Only a Gaussian model's standard errors use it."""

    def footnotes(self) -> list[str]:
        free = self.rows - len(self.coefficients)
        fit = f"Deviance {figure(self.deviance, 5)} on {free:,} degrees of freedom."
        return [*super().footnotes(), fit]


@identifier("GLM")
class GLM(Regression[GLMFit], frozen=True):
    """Linear, logistic or Poisson regression. Its result is a `GLMFit`.

    Rows with a missing value are left out and counted. There are no interactions, weights,
    penalties or time-varying terms, because a coordinator that could construct columns could single
    out patients. Separation, collinearity, too few rows and no convergence raise `NotEstimable`.
    """

    sends: ClassVar[str] = "sums over all its complete rows: counts, a gradient and a Hessian"
    _releases_crosstabs: ClassVar[bool] = True

    outcome: str
    """The column to explain. This is the first argument, and `predictors` the second."""
    predictors: Sequence[str] = ()
    """The columns that explain it. The model always has an intercept too."""
    family: str = "gaussian"
    """"gaussian", "binomial" or "poisson", each with its canonical link."""
    exposure: str | None = None
    """For a Poisson model of rates, the column that each count is relative to, such as
    person-years."""

    def __post_init__(self) -> None:
        settings.as_lists(self, "predictors")
        family = str(self.family).lower()
        structs.force_setattr(self, "family", _SYNONYMS.get(family, family))
        settings.check_among("family", [self.family], _FAMILIES)
        self._check_settings(self.predictors)
        for setting, needed in (("exposure", "poisson"), ("positive", "binomial")):
            if getattr(self, setting) is not None and self.family != needed:
                raise InvalidInput(f'{setting} needs family="{needed}". Set that, or leave it out.')

    def reads(self) -> list[str]:
        return [self.outcome, *self.predictors, *settings.given(self.exposure)]

    @query
    def outcome_sums(self, table: SiteTable, *, design: Any, centre: float) -> dict[str, Any]:
        """Query: the sums of the outcome, of its squares and of the exposure."""
        y, exposure = self._outcome(self._rows_at(table, design))
        return {
            "sum": y.sum(),
            "squares": np.square(y - centre).sum(),
            "exposure": exposure.sum(),
            "negative": (y < 0).any(),
            "unexposed": (exposure <= 0).any(),
        }

    @query
    def likelihood(
        self, table: SiteTable, *, design: Any, point: Floats, centre: float, scale: float
    ) -> dict[str, Any]:
        """Query: the deviance, gradient and Hessian at a point."""
        rows = self._rows_at(table, design)
        y, exposure = self._outcome(rows)
        x = np.column_stack([np.ones(len(y)), rows.x])
        linear = x @ point
        if self.family == "gaussian":
            residual, weight = (y - centre) / scale - linear, np.ones(len(y))
            deviance = residual**2
        elif self.family == "binomial":
            yes, no = special.expit(linear), special.expit(-linear)
            residual, weight = np.where(y > 0, no, -yes), yes * no
            deviance = 2 * np.logaddexp(0, np.where(y > 0, -linear, linear))
        else:
            linear = np.minimum(linear + np.log(exposure), _LARGEST_LOG_RATE)
            residual, weight = y - np.exp(linear), np.exp(linear)
            deviance = 2 * (special.xlogy(y, y) - y * linear - residual)
        return {
            "deviance": deviance.sum(),
            "pearson": (residual**2 / np.maximum(weight, 1e-12)).clip(max=1e30).sum(),
            "gradient": residual @ x,
            "information": (x.T * weight) @ x,
        }

    async def run(self, sites: Consortium) -> GLMFit:
        columns = await self._columns_of(sites)
        numbers, binary = settings.given(self.outcome, self.exposure), None
        if self.family == "binomial":
            numbers, binary = [], await binary_column(sites, columns[self.outcome], self.positive)
        for name in numbers:
            catalog.refuse_text(columns[name], f"the {self.family} family's outcome and exposure")
        pooled = await self._agree(sites, [columns[n] for n in self.predictors], numbers, binary)
        design, free = pooled.design, pooled.rows - len(pooled.terms) - 1
        constant, centre, scale = await self._start(sites, design, pooled.rows)
        newest: dict[str, Any] = {}

        async def evaluate(point: Floats) -> Likelihood:
            arguments = {"design": design, "point": point, "centre": centre, "scale": scale}
            newest.update(await sites.sum(self.likelihood, **arguments))
            sites.log("deviance", float(newest["deviance"]) * scale**2)
            return Likelihood(-newest["deviance"] / 2, newest["gradient"], newest["information"])

        best = await newton.maximize(
            evaluate,
            np.array([constant, *np.zeros(len(pooled.terms))]),
            [None, *pooled.terms],
            outcome=self.outcome,
            max_iterations=self.max_iterations,
        )
        unscale = np.diag(scale / np.array([1, *design.scale]))
        unscale[0, 1:] = -np.diag(unscale)[1:] * design.centre
        values, covariance = unscale @ best.point, unscale @ best.covariance @ unscale.T
        values[0] += centre
        dispersion, gaussian = float(newest["pearson"]) / free, self.family == "gaussian"
        if self.family == "poisson" and dispersion > _OVERDISPERSED:
            sites.warn(
                "overdispersed",
                f"{self.outcome!r} varies {dispersion:.1f} times as much as Poisson counts do, so "
                f"the standard errors are about {math.sqrt(dispersion):.1f} times too small.",
            )
        name, ratio = _FAMILIES[self.family]
        return GLMFit(
            **estimates(
                [INTERCEPT, *pooled.terms],
                values,
                covariance * (dispersion if gaussian else 1),
                self.confidence,
                free if gaussian else None,
            ),
            model=f"{name} regression of {binary.meaning if binary else self.outcome}",
            family=self.family,
            ratio_name=ratio,
            references=pooled.references,
            deviance=-2 * float(best.value) * scale**2,
            dispersion=dispersion * scale**2,
            iterations=best.iterations,
            rows=pooled.rows,
            rows_left_out=sites.rows - pooled.rows,
        )

    async def _start(self, sites: Consortium, design: Any, rows: int) -> tuple[float, float, float]:
        """The constant of a model with no other term, and the outcome's centre and scale."""
        sums = await sites.sum(self.outcome_sums, design=design, centre=0.0)
        mean = float(sums["sum"]) / rows
        if self.family == "gaussian":
            sums = await sites.sum(self.outcome_sums, design=design, centre=mean)
            if (scale := math.sqrt(sums["squares"] / rows)) > 1e-13 * abs(mean):
                return 0.0, mean, scale
        elif sums["negative"]:
            raise InvalidInput(f"{self.outcome!r} has a negative value, and so is not a count.")
        elif sums["unexposed"]:
            raise InvalidInput(f"The exposure {self.exposure!r} must be above 0 in every row.")
        elif self.family == "poisson" and mean > 0:
            return math.log(sums["sum"] / sums["exposure"]), 0.0, 1.0
        elif 0 < mean < 1:
            return math.log(mean / (1 - mean)), 0.0, 1.0
        raise NotEstimable(f"{self.outcome!r} is the same in every complete row: nothing to fit.")

    def _outcome(self, rows: ModelRows) -> tuple[Floats, Floats]:
        y = rows.binary if self.family == "binomial" else rows.numbers[0]
        return y, rows.numbers[1] if self.exposure else np.ones(len(y))
