"""What GLM and Cox share: the complete rows as a matrix of terms, and a table of coefficients."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, structs
from scipy import special

from fedcore.analytics import arrays, catalog, outcomes, settings
from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.arrays import Floats
from fedcore.analytics.catalog import Value, Variable
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.outcomes import BinaryColumn
from fedcore.analytics.results import StudyResult, figure, interval, p_value
from fedcore.analytics.site_table import SiteTable
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput
from fedcore.settings.checks import number, whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

R = TypeVar("R")

INTERCEPT = "intercept"
_ROWS_FOR_A_TERM = 3
"""Under a policy with min_cell. With fewer, a site's sums come close to giving its rows."""


class DesignColumn(Struct, frozen=True):
    name: str
    keys: list[str] | None = None
    """Its categories; None for a number."""
    terms: list[int] = []
    """The places of those categories that have a term."""


class Design(Struct, frozen=True):
    """How a site turns its table into a model's rows."""

    predictors: list[DesignColumn]
    numbers: list[str]
    """Such as a count, a time or an exposure."""
    binary: BinaryColumn | None = None
    centre: list[float] = []
    scale: list[float] = []


class ModelRows(Struct, frozen=True):
    x: Floats
    numbers: list[Floats]
    binary: Floats
    counts: Floats
    """For each predictor with categories, of each of them and then of the unnamed rest."""


class PooledDesign(Struct, frozen=True):
    design: Design
    terms: list[str]
    references: dict[str, str]
    rows: int
    positives: int


class Regression(Analysis[R], frozen=True, kw_only=True):
    """The settings and the queries that `GLM` and `Cox` share."""

    _releases_crosstabs: ClassVar[bool] = False
    """Whether the Hessian gives the counts of each pair of categories."""

    categorical: Sequence[str] = ()
    """Predictors whose numbers are codes. Text and pandas' categories need not be named."""
    reference: Mapping[str, Value] = {}
    """For a predictor, the category to compare the others with. The default is the lowest number or
    the first in the alphabet, whatever order a DataFrame's dtype has."""
    positive: Sequence[Value] | None = None
    """The values of the outcome or the event that mean yes. The default is the later of two, such
    as 1 or "yes". The table's title says which, and the study warns unless that is plain."""
    confidence: float = 0.95
    """The level of the intervals."""
    max_iterations: int = 100
    """The most steps of Newton's method."""

    def _check_settings(self, predictors: Sequence[str]) -> None:
        settings.as_lists(self, "categorical", "positive")
        settings.check_columns(*self.reads() or ())
        if not isinstance(self.reference, Mapping):
            raise InvalidInput('reference maps a predictor to a category, as in {"rx": "placebo"}.')
        settings.check_among("A predictor in categorical", self.categorical, predictors)
        settings.check_among("A predictor in reference", self.reference, predictors)
        number("confidence", self.confidence, above=0, below=1)
        whole_number("max_iterations", self.max_iterations, at_least=1)
        if INTERCEPT in predictors:
            raise InvalidInput(f"{INTERCEPT!r} names the constant. Rename that column.")

    @query
    def term_sums(self, table: SiteTable, *, design: Any) -> dict[str, Any]:
        """Query: the number of complete rows, their categories' counts, and each term's sums."""
        rows = self._rows_at(table, design)
        return {
            "rows": len(rows.x),
            "counts": rows.counts.astype(np.int64),
            "positives": (rows.binary == 1).sum(),
            "unnamed": (rows.binary == outcomes.UNNAMED).sum(),
            "sums": rows.x.sum(0),
            "squares": np.square(rows.x).sum(0),
        }

    def _rows_at(self, table: SiteTable, design: Any) -> ModelRows:
        """The rows that have every value, if the site's policy allows sums over them."""
        key = arrays.pack(design), table.min_cell
        if table.cache.get("design") != key:
            own = _model_rows(table, msgspec.convert(design, Design), self._releases_crosstabs)
            table.cache.update(design=key, rows=own)
        rows: ModelRows = table.cache["rows"]
        return rows

    def coded(self) -> list[str]:
        return [*self.categorical, *self.reference]

    async def _columns_of(self, sites: Consortium) -> dict[str, Variable]:
        return await catalog.variables(sites, self.reads(), self.coded())

    async def _agree(
        self,
        sites: Consortium,
        predictors: Sequence[Variable],
        numbers: Sequence[str],
        binary: BinaryColumn | None,
    ) -> PooledDesign:
        """Settle the terms, and centre and scale each, so that the fit is as exact in any unit."""
        columns = [
            DesignColumn(each.name, list(catalog.named(each)))
            if each.categorical
            else DesignColumn(each.name)
            for each in predictors
        ]
        design = Design(columns, list(numbers), binary)
        first = await sites.sum(self.term_sums, design=design)
        if not (rows := int(first["rows"])):
            raise NotEstimable(f"No row has every value. {await self._emptiest(sites)}")
        catalog.refuse_unnamed(binary.name if binary else "", int(first["unnamed"]))
        counts, terms, references = iter(first["counts"].tolist()), list[str](), {}
        for place, (column, variable) in enumerate(zip(columns, predictors, strict=True)):
            if column.keys is None:
                terms.append(column.name)
                continue
            own = {key: next(counts) for key in column.keys}
            catalog.refuse_unnamed(column.name, next(counts))
            labels = catalog.named(variable)
            reference, *others = self._levels(sites, variable, own)
            columns[place] = structs.replace(column, terms=[column.keys.index(k) for k in others])
            terms += [f"{column.name}={labels[key]}" for key in others]
            references[column.name] = labels[reference]
        if rows <= len(terms) + 1:
            raise NotEstimable(
                f"{counted(rows, 'row')} with every value cannot give {len(terms) + 1} "
                f"coefficients, for {listed(map(repr, terms))}. {await self._emptiest(sites)}"
            )
        if references:
            first = await sites.sum(self.term_sums, design=design)
        centre = first["sums"] / rows
        design = structs.replace(design, centre=centre.tolist())
        scale = np.sqrt((await sites.sum(self.term_sums, design=design))["squares"] / rows)
        if constant := list(itertools.compress(terms, scale <= 1e-13 * np.abs(centre))):
            raise NotEstimable(f"{constant[0]!r} is the same in every complete row. Leave it out.")
        design = structs.replace(design, scale=scale.tolist())
        return PooledDesign(design, terms, references, rows, int(first["positives"]))

    async def _emptiest(self, sites: Consortium) -> str:
        """Advice that names the column with the most missing values."""
        column = min((await self._columns_of(sites)).values(), key=lambda each: each.present)
        if column.present == sites.rows:
            return "Use fewer predictors."
        return f"{column.name!r} is missing in {sites.rows - column.present:,}: leave it out."

    def _levels(self, sites: Consortium, column: Variable, counts: Mapping[str, int]) -> list[str]:
        """The categories of the complete rows, with the reference first."""
        keys, labels = [key for key, count in counts.items() if count], catalog.named(column)
        if len(keys) < 2:
            raise NotEstimable(f"{column.name!r} is the same in every complete row. Leave it out.")
        if rare := [repr(labels[key]) for key in keys if counts[key] < sites.min_cell]:
            sites.warn(
                "small-category",
                f"In {column.name!r}, fewer than {sites.min_cell} rows have {listed(rare)}. Such a "
                "coefficient is unsteady, and says much of those rows: merge it with another.",
                column.name,
            )
        if column.name not in self.reference:
            return keys
        if (first := column.key_of(self.reference[column.name], "reference")) not in keys:
            raise NotEstimable(f"No complete row has the reference of {column.name!r}.")
        return [first, *(key for key in keys if key != first)]


class RegressionFit(StudyResult, frozen=True, kw_only=True):
    """The coefficients of a regression, with their errors, intervals and Wald tests.

    Each dict is by term: "intercept", a number's name, or "column=category". A linear model's tests
    use Student's distribution, and others the normal one.
    """

    model: str
    """The model in words, as the table's title."""
    coefficients: dict[str, float]
    standard_errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    p_values: dict[str, float]
    covariance: Floats
    """The covariance matrix of the coefficients, in their order."""
    references: dict[str, str]
    """For each predictor with categories, the one that the others are compared with."""
    confidence: float
    iterations: int
    ratio_name: str | None
    """What the exponential of a coefficient is, such as "odds ratio"."""

    @property
    def ratios(self) -> dict[str, float]:
        """The exponential of each coefficient: an odds, rate or hazard ratio."""
        return {term: _exp(value) for term, value in self.coefficients.items()}

    @property
    def ratio_intervals(self) -> dict[str, tuple[float, float]]:
        """The interval of each ratio."""
        return {term: (_exp(low), _exp(high)) for term, (low, high) in self.intervals.items()}

    def title(self) -> str:
        return self.model

    def records(self) -> list[dict[str, Any]]:
        found = []
        for term, value in self.coefficients.items():
            low, high = self.intervals[term]
            record = {"term": term, "coefficient": value}
            record |= {"standard_error": self.standard_errors[term], "low": low, "high": high}
            record["p_value"] = self.p_values[term]
            if self.ratio_name:
                name = self.ratio_name.replace(" ", "_")
                record |= {name: _exp(value), f"{name}_low": _exp(low), f"{name}_high": _exp(high)}
            found.append(record)
        return found

    def cells(self) -> list[list[str]]:
        ratio = [self.ratio_name.capitalize()] if self.ratio_name else []
        rows = [["Term", "Coefficient", "SE", *ratio, f"{100 * self.confidence:g}% CI", "p"]]
        for term, value in self.coefficients.items():
            ends = (self.ratio_intervals if ratio else self.intervals)[term]
            own = [figure(value), figure(self.standard_errors[term])]
            own += [figure(_exp(value), 3)] * len(ratio)
            rows.append([term, *own, interval(*ends), p_value(self.p_values[term])])
        return rows

    def footnotes(self) -> list[str]:
        levels = listed((f"{name}={label}" for name, label in self.references.items()), 100)
        return [f"Compared with {levels}."] if levels else []

    def plots(self) -> dict[str, "Figure"]:
        from fedcore.analytics import plots

        values, ends = self.coefficients, self.intervals
        if self.ratio_name:
            values, ends = self.ratios, self.ratio_intervals
        points = {term: (values[term], *ends[term]) for term in values if term != INTERCEPT}
        label = f"{self.ratio_name or 'coefficient'} ({100 * self.confidence:g}% CI)"
        drawn = plots.forest(points, self.model, label, ratios=self.ratio_name is not None)
        return {"forest": drawn} if points else {}


def estimates(
    terms: Sequence[str],
    values: Floats,
    covariance: Floats,
    confidence: float,
    degrees_of_freedom: int | None = None,
) -> dict[str, Any]:
    """A fit's fields, by Wald's test: with Student's distribution, or else the normal one."""
    errors, tail = np.sqrt(np.diag(covariance)), (1 + confidence) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = -np.abs(values / errors)
    if degrees_of_freedom is None:
        reach, p = special.ndtri(tail), 2 * special.ndtr(scores)
    else:
        reach = special.stdtrit(degrees_of_freedom, tail)
        p = 2 * special.stdtr(degrees_of_freedom, scores)
    ends = zip((values - reach * errors).tolist(), (values + reach * errors).tolist(), strict=True)
    columns = {
        "coefficients": values.tolist(),
        "standard_errors": errors.tolist(),
        "intervals": ends,
        "p_values": p.tolist(),
    }
    by_term = {name: dict(zip(terms, each, strict=True)) for name, each in columns.items()}
    return {**by_term, "covariance": covariance, "confidence": confidence}


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf


def _model_rows(table: SiteTable, design: Design, crosstabs: bool) -> ModelRows:
    def read(column: DesignColumn) -> Floats:
        if column.keys is None:
            return table.numbers(column.name)
        return np.where((codes := table.codes(column.name, column.keys)) < 0, np.nan, codes)

    binary = design.binary.read(table) if design.binary else np.zeros(table.rows)
    values = [*map(read, design.predictors), *map(table.numbers, design.numbers), binary]
    complete = ~np.any([np.isnan(each) for each in values], 0)
    *values, binary = (each[complete] for each in values)
    table.check_rows(len(binary))
    terms, counts = list[Any](), list[Any]([np.zeros(0)])
    for column, own in zip(design.predictors, values, strict=False):
        if column.keys is None:
            terms.append(own)
        else:
            terms += [own == place for place in column.terms]
            counts.append(np.bincount(own.astype(int), minlength=len(column.keys) + 1))
    if table.min_cell and len(binary):
        if _ROWS_FOR_A_TERM * (len(terms) + 1) > len(binary):
            table.refuse(f"the site has fewer than {_ROWS_FOR_A_TERM} rows for each coefficient.")
        numbers = [DesignColumn(name) for name in design.numbers]
        columns = [*design.predictors, *numbers, DesignColumn(getattr(design.binary, "name", ""))]
        _check_cells(table, list(zip(columns, [*values, binary], strict=True)), crosstabs)
    x = np.array(terms, np.float64).reshape(len(terms), len(binary)).T
    x = (x - (design.centre or 0)) / (design.scale or 1)
    return ModelRows(x, values[len(design.predictors) :], binary, np.concatenate(counts))


def _check_cells(
    table: SiteTable, columns: Sequence[tuple[DesignColumn, Floats]], crosstabs: bool
) -> None:
    """The sum of a column that is mostly one value counts the other rows, and the sum of the
    products of two columns of categories is their table of counts."""
    coded: dict[str, Any] = {}
    for column, values in columns:
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if 2 * counts.max() >= len(values):
            table.check_counts(len(values) - counts.max(), repr(column.name))
        if column.keys is not None or len(counts) == 2:
            table.check_counts(counts, repr(column.name))
            for other, theirs in coded.items() if crosstabs else ():
                pairs = np.bincount(theirs * len(counts) + codes)
                table.check_counts(pairs, f"{other!r} by {column.name!r}")
            coded[column.name] = codes
