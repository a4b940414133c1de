"""`Evaluate`: each site scores its own rows, and sends histograms of the probabilities."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from msgspec import structs
from torch import nn

from fedcore.analytics import catalog, settings
from fedcore.analytics.analysis import Analysis, ColumnReader, query
from fedcore.analytics.catalog import Value
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.evaluation import performance, scoring
from fedcore.analytics.evaluation.performance import ClassPerformance, Performance
from fedcore.analytics.evaluation.scoring import ExportedModel, Scores
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.trees.boosting import TreesFit
from fedcore.analytics.trees.ensemble import TreeEnsemble
from fedcore.data.typed import TypedTable
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.formats import identifier
from fedcore.settings.checks import number

_CLASS = "class"
_DIGEST = "sha256"


@identifier("Evaluate")
class Evaluate(Analysis[Performance], frozen=True):
    """A classifier's AUC, sensitivity, specificity and calibration on the sites' rows.

    The result is a `Performance`. Sites send histograms of the probabilities in about 4,000 bins,
    so the AUC is that of the pooled rows and not a mean of the sites'. With more than two classes,
    each is set against the rest. Models of a number, or of several labels, are refused.
    """

    sends: ClassVar[str] = "a histogram of the model's probabilities for each class"

    model: Any = None
    """The result of `BoostedTrees` or its saved file, a `Predictor`, or a torch module that gives
    logits or ends in a sigmoid or a softmax.

    For a torch module, each site has `(x, y)`, a `Dataset` or a `DataLoader`, or else a table with
    `label` and `predictors`. Trees travel to real sites. A torch model or a `Predictor` does not:
    each site gives its own copy to `StudySite`, or to `fedcore join --evaluate`.
    """
    label: str | None = None
    """The column of the true class; by default the one that the model was trained on."""
    predictors: Sequence[str] = ()
    """The columns that a torch module takes as they are."""
    scores: str | None = None
    """In place of a model, a column of probabilities."""
    positive: Sequence[Value] | None = None
    """With `scores` or `predictors`, the values of the label that mean yes."""
    threshold: float = 0.5
    """The probability from which a row is called positive."""
    by_site: bool | None = None
    """Whether each site has figures too. By default it has, unless the study has secure
    aggregation."""
    confidence: float = 0.95

    def __post_init__(self) -> None:
        settings.as_lists(self, "predictors", "positive")
        settings.check_columns(*settings.given(self.label, self.scores), *self.predictors)
        number("threshold", self.threshold, above=0, below=1)
        number("confidence", self.confidence, above=0, below=1)
        model = self.model.model if isinstance(self.model, TreesFit) else self.model
        if isinstance(model, str | PathLike):
            model = TreeEnsemble.load(model)
        elif isinstance(model, dict) and _DIGEST not in model:
            model = msgspec.convert(model, TreeEnsemble)
        structs.force_setattr(self, "model", model)
        known = isinstance(model, TreeEnsemble | ExportedModel | nn.Module | dict)
        if not (known if self.scores is None else model is None):
            raise InvalidInput(
                "Evaluate takes one of: boosted trees, a Predictor, a torch module, and scores=."
            )
        if scoring.class_names(model) and (self.predictors or self.positive):
            raise InvalidInput("This model knows its columns. Leave out predictors and positive.")
        if (self.predictors or self.scores) and self.label is None:
            raise InvalidInput("Name the column of the true class in label.")

    def plain(self) -> Self:
        # Trees travel, since they are only numbers. A torch model is named by its digest.
        if not isinstance(self.model, ExportedModel | nn.Module):
            return self
        return structs.replace(self, model={_DIGEST: scoring.digest_of(self.model)})

    def load(self, read: ColumnReader) -> TypedTable:
        classes, probabilities = self._scores(read)
        if not np.isin(classes[~np.isnan(classes)], np.arange(len(probabilities))).all():
            raise InvalidInput(
                f"The label {f'{self.label!r} ' * bool(self.label)}has a value that is none of the "
                f"model's {len(probabilities)} classes. Recode it, or name values in positive."
            )
        columns: dict[str, Any] = {str(place): each for place, each in enumerate(probabilities)}
        return TypedTable(columns | {_CLASS: classes}, len(classes), ())

    @query
    def score_histograms(self, table: SiteTable, *, classes: list[int]) -> dict[str, Any]:
        """Query: for each class, histograms of its probability in the other rows and in its own."""
        truth, edges = table.numbers(_CLASS), performance.edges_for(self.threshold)
        table.check_rows(int((known := ~np.isnan(truth)).sum()))
        counts = np.zeros((len(classes), 2, len(edges) - 1), np.int64)
        for own, each in zip(counts, classes, strict=True):
            bins = np.searchsorted(edges[1:-1], table.numbers(str(each))[known], "right")
            np.add.at(own, ((truth[known] == each) * 1, bins), 1)
        return {"counts": table.rounded(counts, "a class")}

    async def run(self, sites: Consortium) -> Performance:
        contents = await sites.gather(catalog.column_contents, dict[str, str])
        count = max(map(len, contents.values())) - 1
        names = scoring.class_names(self.model) or [f"class {place}" for place in range(count)]
        classes = [1] if len(names) == 2 else list(range(len(names)))
        own: dict[Any, Any] = {}
        if settings.shows_sites(self.by_site, sites):
            answers = await sites.gather(self.score_histograms, dict[str, Any], classes=classes)
            own = {site: answer["counts"] for site, answer in answers.items()}
            pooled = np.sum(list(own.values()), 0)
        else:
            pooled = (await sites.sum(self.score_histograms, classes=classes))["counts"]
        shown, at_sites = {}, {site: dict[str, Any]() for site in own}
        terms = self.threshold, self.confidence, sites.min_cell
        for place, name in enumerate(names[each] for each in classes):
            if pooled[place].sum(1).min() < max(sites.min_cell, 1):
                raise NotEstimable(
                    f"In the label {f'{self.label!r} ' * bool(self.label)}too few rows are, or are "
                    f"not, of {name!r}: fewer than {max(sites.min_cell, 1)}. Test on more rows, or "
                    "lower min_cell."
                )
            shown[name] = ClassPerformance.of(pooled[place], *terms)
            totals = np.array([each[place].sum(1) for each in own.values()]).reshape(-1, 2)
            for site, hide in zip(
                own, performance.hidden_sites(totals, sites.min_cell), strict=True
            ):
                at_sites[site][name] = (
                    None if hide else ClassPerformance.of(own[site][place], *terms)
                )
        return Performance(
            classes=shown,
            by_site=at_sites,
            threshold=self.threshold,
            confidence=self.confidence,
            rows=(rows := int(pooled[0].sum())),
            rows_left_out=sites.rows - rows,
        )

    def _scores(self, read: ColumnReader) -> Scores:
        model = self.model
        if isinstance(model, dict):
            if read.model is None or scoring.digest_of(read.model) != model[_DIGEST]:
                raise PolicyRefused("model", "the site was not given the model that is evaluated.")
            model = read.model
        if isinstance(model, TreeEnsemble):
            return scoring.of_trees(model, read, self.label)
        if isinstance(model, ExportedModel):
            return scoring.of_export(model, read, self.label)
        if self.label is None:
            return scoring.of_examples(model, read.source)
        if not (names := settings.given(self.scores) or self.predictors):
            raise InvalidInput("Name the columns that the model takes, in predictors.")
        return scoring.of_columns(model, read, self.label, names, self.positive)
