"""A classifier's figures, from its histograms of probabilities for the negatives and positives."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct
from scipy import special

from fedcore.analytics import suppression
from fedcore.analytics.arrays import Floats, Integers
from fedcore.analytics.results import HIDDEN, OVERALL, StudyResult, figure
from fedcore.clients import ClientId

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TENTHS = np.arange(11) / 10
_FIGURES = ("auc", "auc_low", "auc_high", "sensitivity", "specificity", "observed", "predicted")


def edges_for(threshold: float) -> Floats:
    """On the scale of the logit, so that the scores of a rare class are told apart too."""
    return np.unique(
        np.r_[special.expit(np.sinh(np.arange(-2000, 2001) / 500)), _TENTHS, threshold]
    )


class CalibrationBin(Struct, frozen=True):
    low: float
    high: float
    rows: int
    predicted: float
    observed: float


class ClassPerformance(Struct, frozen=True, kw_only=True, eq=False):
    """How well one class is told from the rest.

    A figure is NaN if the rows lack a class that it needs.
    """

    rows: int
    positives: int
    auc: float
    auc_low: float
    auc_high: float
    """With `auc_low`, DeLong's interval."""
    sensitivity: float
    specificity: float
    observed: float
    """The share of positives, to compare with the mean probability that was `predicted`."""
    predicted: float
    calibration: list[CalibrationBin]
    """For each tenth of the probability, its `low`, `high`, `rows`, `predicted` and `observed`. A
    tenth with too few rows is joined to a neighbour."""
    roc: tuple[Floats, Floats]
    """The false and the true positive rates."""

    @classmethod
    def of(
        cls, counts: Integers, threshold: float, confidence: float, least: int
    ) -> "ClassPerformance":
        """Compute the figures from the histograms of the negatives and the positives."""
        edges, (negatives, positives) = edges_for(threshold), counts.sum(1).tolist()
        middles, called = (edges[:-1] + edges[1:]) / 2, edges[:-1] >= threshold
        no, yes = counts[0] / (negatives or math.nan), counts[1] / (positives or math.nan)
        beaten, beating = no.cumsum() - no / 2, 1 - yes.cumsum() + yes / 2
        auc = float(yes @ beaten)
        variance = yes @ (beaten - auc) ** 2 / (positives - 1 or math.nan)
        variance += no @ (beating - auc) ** 2 / (negatives - 1 or math.nan)
        reach = float(special.ndtri((1 + confidence) / 2) * np.sqrt(variance))
        rows, used = negatives + positives, counts.any(0)
        return cls(
            rows=rows,
            positives=positives,
            auc=auc,
            auc_low=max(auc - reach, 0),
            auc_high=min(auc + reach, 1),
            sensitivity=float(yes @ called),
            specificity=float(no @ ~called),
            observed=positives / (rows or math.nan),
            predicted=float(counts.sum(0) @ middles) / (rows or math.nan),
            calibration=_calibration(counts, middles, least),
            roc=(np.r_[0, no[used][::-1].cumsum()], np.r_[0, yes[used][::-1].cumsum()]),
        )


class Performance(StudyResult, frozen=True, kw_only=True):
    """The result of `Evaluate`. Its JSON leaves out the ROC curves, whose steps are single rows."""

    classes: dict[str, ClassPerformance]
    """The figures of each class. With two classes, it has only the second."""
    by_site: dict[ClientId, dict[str, ClassPerformance | None]]
    """The same for each site, with `None` where they are suppressed."""
    threshold: float
    confidence: float

    @property
    def auc(self) -> float:
        """The area under the ROC curve, or with more than two classes the mean of theirs."""
        return self._mean("auc")

    @property
    def sensitivity(self) -> float:
        """The sensitivity at `threshold`, or the mean of the classes'."""
        return self._mean("sensitivity")

    @property
    def specificity(self) -> float:
        """The specificity at `threshold`, or the mean of the classes'."""
        return self._mean("specificity")

    def title(self) -> str:
        return "Performance" + f" for {next(iter(self.classes))}" * (len(self.classes) == 1)

    def records(self) -> list[dict[str, Any]]:
        return [
            {"stratum": stratum, "class": name}
            | {key: own and getattr(own, key) for key in ("rows", "positives", *_FIGURES)}
            for name in self.classes
            for stratum, own in self._strata(name).items()
        ]

    def cells(self) -> list[list[str]]:
        header = ["", "Class", "Rows", "Positives", "AUC", f"{100 * self.confidence:g}% CI"]
        rows = [[*header, "Sensitivity", "Specificity", "Observed", "Predicted"]]
        for record in self.records():
            row = [_decimals(v) if k in _FIGURES else figure(v) for k, v in record.items()]
            row[5:7] = [" to ".join(row[5:7]) if row[5][0].isdigit() else row[5]]
            rows.append(row)
        return rows if len(self.classes) > 1 else [[row[0], *row[2:]] for row in rows]

    def footnotes(self) -> list[str]:
        notes = [f"A row is called positive from a probability of {self.threshold:g} on."]
        if any(None in each.values() for each in self.by_site.values()):
            notes.append(f"{HIDDEN} Suppressed: this site, or another, has few rows of a class.")
        return notes

    def fields(self) -> dict[str, Any]:
        kept = {k: v for k, v in super().fields().items() if k not in ("classes", "by_site")}
        bins = {
            name: {stratum: own and own.calibration for stratum, own in self._strata(name).items()}
            for name in self.classes
        }
        return kept | {"auc": self.auc, "calibration": bins}

    def plots(self) -> dict[str, "Figure"]:
        from fedcore.analytics import plots

        shown = self.classes
        if len(shown) == 1:
            shown = {name: own for name, own in self._strata(next(iter(shown))).items() if own}
        roc = {f"{n} (AUC {own.auc:.3f})": own.roc for n, own in shown.items() if own.auc >= 0}
        calibration = {
            name: ([b.predicted for b in own.calibration], [b.observed for b in own.calibration])
            for name, own in shown.items()
        }
        return {
            "roc": plots.unit_square(roc, "ROC", "1 - specificity", "Sensitivity"),
            "calibration": plots.unit_square(
                calibration, "Calibration", "Predicted", "Observed", marker="o"
            ),
        }

    def _strata(self, name: str) -> dict[str, ClassPerformance | None]:
        sites = {f"Site {site}": own[name] for site, own in self.by_site.items()}
        return {OVERALL: self.classes[name], **sites}

    def _mean(self, name: str) -> float:
        return float(np.mean([getattr(own, name) for own in self.classes.values()]))


def hidden_sites(counts: Integers, least: int) -> list[bool]:
    """For each site's negatives and positives."""
    hidden = (small := suppression.is_small(counts, least)).sum(1) > 0
    for column in np.flatnonzero(small.any(0)):
        hidden = suppression.completed(counts[:, column], hidden, least)
    return list(hidden.tolist())


def _calibration(counts: Integers, middles: Floats, least: int) -> list[CalibrationBin]:
    rows, found, low = counts.sum(0), [], 0.0
    for high in _TENTHS[1:].tolist():
        inside = (middles > low) & (middles < high)
        total, rest = int(rows[inside].sum()), rows[middles > high].sum()
        if total >= max(least, 1) and not 0 < rest < least:
            predicted, observed = rows[inside] @ middles[inside], counts[1, inside].sum()
            found.append(
                CalibrationBin(low, high, total, *(float(n / total) for n in (predicted, observed)))
            )
            low = high
    return found


def _decimals(value: float | None) -> str:
    return figure(value) if value is None or math.isnan(value) else f"{value:.3f}"
