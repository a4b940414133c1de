"""`BoostedTrees`: agree on the label and the bins, and then add trees round by round."""

import functools
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fedcore.analytics import arrays, catalog, settings, value_search
from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.arrays import Floats, Integers
from fedcore.analytics.catalog import Value, Variable
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.outcomes import binary_column
from fedcore.analytics.results import StudyResult
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.trees.ensemble import Tree, TreeEnsemble, TreeInput, TreeLabel
from fedcore.analytics.trees.histograms import GAIN, LEFT, VALUE, BinnedRows, Nodes
from fedcore.analytics.trees.splits import TreeGrower
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.options import TableOptions
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.settings.checks import did_you_mean, number, whole_number

_ABOVE_ALL = float(np.finfo(np.float32).max)


class TreesFit(StudyResult, frozen=True, kw_only=True):
    """The result of `BoostedTrees`. `write` also saves the trees, as `model.json`."""

    model: TreeEnsemble

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or an empty list for regression."""
        return self.model.label.classes

    @property
    def importance(self) -> dict[str, float]:
        """Each column's share of the gain of all splits, from the largest down."""
        columns = [each.column for each in self.model.inputs for _ in each.names]
        gains = dict.fromkeys(columns, 0.0)
        for tree in self.model.trees:
            for feature, gain in zip(tree.split_indices, tree.loss_changes, strict=True):
                gains[columns[feature]] += gain
        total = sum(gains.values()) or 1
        return {name: gains[name] / total for name in sorted(gains, key=lambda n: -gains[n])}

    def predict(self, source: Any, *, table: TableOptions | None = None) -> Floats:
        """Predict for each row of a file or a DataFrame, as `TreeEnsemble.predict` does."""
        return self.model.predict(source, table=table)

    def save(self, path: str | PathLike[str]) -> None:
        """Save the trees for XGBoost, as `TreeEnsemble.save` does."""
        self.model.save(path)

    def title(self) -> str:
        return f"Boosted trees for {self.model.label.column}"

    def records(self) -> list[dict[str, Any]]:
        return [{"column": name, "share_of_gain": gain} for name, gain in self.importance.items()]

    def cells(self) -> list[list[str]]:
        shares = ([name, f"{100 * gain:.1f}%"] for name, gain in self.importance.items())
        return [["Column", "Share of gain"], *shares]

    def footnotes(self) -> list[str]:
        kind = f"the classes {listed(self.classes, 12)}" if self.classes else "a number"
        return [f"{counted(len(self.model.trees), 'tree')} predict {kind}."]

    def fields(self) -> dict[str, Any]:
        kept = {key: value for key, value in super().fields().items() if key != "model"}
        return kept | {"classes": self.classes, "features": self.model.feature_names}

    def write(self, folder: str | PathLike[str], *, plots: bool = True) -> list[Path]:
        written = super().write(folder, plots=plots)
        self.save(path := written[0].with_name("model.json"))
        return [*written, path]


@identifier("BoostedTrees")
class BoostedTrees(Analysis[TreesFit], frozen=True):
    """Gradient-boosted trees, grown as XGBoost grows them. Its result is a `TreesFit`.

    The sums are whole numbers, so the trees do not depend on how the rows are divided among the
    sites. Each category is a feature of 0 or 1, and at each split missing values go to the side
    that suits them. Each level of a tree is one round, so on a small table this is far slower than
    XGBoost. The defaults are XGBoost's, except for `trees` and `depth`.
    """

    sends: ClassVar[str] = "counts by ranges of each column, and sums of gradients for each bin"

    label: str
    """The column to predict."""
    predictors: Sequence[str] | None = None
    """The model's inputs; by default every other column but those in `ignore`."""
    trees: int = 100
    """XGBoost's `num_boost_round`."""
    depth: int = 4
    """XGBoost's `max_depth`, at most 12."""
    learning_rate: float = 0.3
    """XGBoost's `eta`."""
    bins: int = 256
    """XGBoost's `max_bin`, at most 4096."""
    l2: float = 1.0
    """XGBoost's `lambda`."""
    min_child_weight: float = 1.0
    """As in XGBoost. A leaf may rest on few rows, so raise this before you share a model."""
    min_gain: float = 0.0
    """XGBoost's `gamma`."""
    categorical: Sequence[str] = ()
    """Columns whose numbers are codes."""
    ignore: Sequence[str] = ()
    """Columns to leave out."""
    task: str | None = None
    """"classification" or "regression". By default a label of text, or of whole numbers from -1 to
    19, is taken as classes."""
    positive: Sequence[Value] | None = None
    """The label's values that mean yes, which makes two classes of many."""

    def __post_init__(self) -> None:
        settings.as_lists(self, "predictors", "categorical", "ignore", "positive")
        settings.check_columns(self.label, *self.predictors or (), *self.ignore)
        if self.predictors is not None:
            settings.check_among("A column in categorical", self.categorical, self.reads() or ())
        whole_number("trees", self.trees, at_least=1, below=100_001)
        whole_number("depth", self.depth, at_least=1, below=13)
        whole_number("bins", self.bins, at_least=2, below=4097)
        number("learning_rate", self.learning_rate, above=0, at_most=1)
        for name in ("l2", "min_child_weight", "min_gain"):
            number(name, getattr(self, name), at_least=0)
        settings.check_among("task", settings.given(self.task), ("classification", "regression"))
        if self.task == "regression" and self.positive is not None:
            raise InvalidInput('positive makes two classes. Leave out task="regression".')

    def reads(self) -> list[str] | None:
        return None if self.predictors is None else [self.label, *self.predictors]

    def coded(self) -> Sequence[str]:
        return self.categorical

    @query
    def label_sums(self, table: SiteTable, *, label: Any, centre: float) -> dict[str, Any]:
        """Query: the counts of the label's classes, or its sum and its squares."""
        _refuse_unmasked(table)
        own = TreeLabel(**label)
        values = (values := own.read(table))[~np.isnan(values)]
        table.check_rows(len(values))
        classes = values.astype(int) + 1 if own.classes else np.zeros(0, int)
        return {
            "rows": len(values),
            "classes": np.bincount(classes, minlength=len(own.classes) + 1),
            "sum": values.sum(),
            "squares": np.square(values - centre).sum(),
        }

    @query
    def value_counts(
        self, table: SiteTable, *, model: Any, starts: list[NDArray[Any]], shift: int
    ) -> dict[str, Any]:
        """Query: counts of each feature's values in ranges, from which the bins are found."""
        _refuse_unmasked(table)
        if (key := ("patterns", arrays.pack(model))) not in table.cache:
            own = msgspec.convert(model, TreeEnsemble)
            known = ~np.isnan(own.label.read(table))
            features = (x[known] for each in own.inputs for x in each.features(table))
            table.cache[key] = list(map(value_search.sorted_patterns, features))
        columns = zip(table.cache[key], starts, strict=True)
        return {"counts": np.concatenate([value_search.count_ranges(*c, shift) for c in columns])}

    @query
    def histograms(
        self, table: SiteTable, *, binning: bytes, nodes: Nodes, starts: Integers, wanted: list[int]
    ) -> dict[str, Any]:
        """Query: for the wanted nodes, the sums of the gradients and Hessians in each bin."""
        _refuse_unmasked(table)
        if not table.rows:
            bins = sum(len(each) + 1 for each in arrays.unpack(binning)[1])
            return {"sums": np.zeros((len(wanted), bins, 2), np.int64), "loss": 0.0}
        if (key := ("bins", binning)) not in table.cache:
            table.cache.clear()
            model, cuts, scale = arrays.unpack(binning)
            table.cache[key] = BinnedRows(table, msgspec.convert(model, TreeEnsemble), cuts, scale)
        rows: BinnedRows = table.cache[key]
        return rows.answer(nodes, starts, wanted)

    async def run(self, sites: Consortium) -> TreesFit:
        columns = await catalog.variables(sites, self.reads(), self.categorical)
        column, inputs = self._parts(columns)
        label = await self._label(sites, column)
        rows, starting, scale = await self._start(sites, label)
        model = TreeEnsemble(inputs=inputs, label=label, start=starting[0] * (label.outputs == 1))
        cuts = await sites.keep("cuts", functools.partial(self._cuts, sites, model))
        grower = TreeGrower(
            sizes=[len(each) + 1 for each in cuts],
            outputs=label.outputs,
            scale=scale,
            depth=self.depth,
            learning_rate=self.learning_rate,
            l2=self.l2,
            min_child_weight=self.min_child_weight,
            min_gain=self.min_gain,
        )
        # XGBoost's format has one starting margin, so those of several classes go in as leaves.
        prior = np.zeros((label.outputs, GAIN + 1), np.float32)
        prior[:, VALUE] = np.array(starting) - model.start
        binning, rounds = arrays.pack((model, cuts, scale)), list[Nodes]()
        forest, starts = prior[:, :GAIN], [0, len(prior)]

        async def ask(growing: Nodes, wanted: list[int]) -> Integers:
            nodes = np.concatenate([forest, growing[:, :GAIN]])
            asked = {"binning": binning, "nodes": nodes, "starts": np.array(starts)}
            found = await sites.sum(self.histograms, **asked, wanted=wanted)
            if len(growing) == label.outputs:
                sites.log("trees", len(rounds))
                sites.log("loss", float(found["loss"]) / rows)
            return found["sums"]

        for round in range(self.trees):
            rounds.append(await sites.keep(f"trees {round}", functools.partial(grower.grow, ask)))
            forest = np.concatenate([forest, rounds[-1][:, :GAIN]])
            starts.append(len(forest))
        if not forest[:, LEFT].any():
            sites.warn(
                "no-split",
                f"No tree found a split for {label.column!r}, so every prediction is the same. "
                "There may be too few rows for min_child_weight.",
            )
        trees = [
            _tree(nodes, root, cuts, 0 if round else prior[root, VALUE])
            for round, nodes in enumerate(rounds)
            for root in range(label.outputs)
        ]
        fitted = structs.replace(model, trees=trees)
        return TreesFit(model=fitted, rows=rows, rows_left_out=sites.rows - rows)

    def _parts(self, columns: dict[str, Variable]) -> tuple[Variable, list[TreeInput]]:
        others = {name_key(name): each for name, each in columns.items()}
        for name in (self.label, *(self.ignore if self.predictors is None else ())):
            if name_key(name) not in others:
                raise InvalidInput(f"No site has a column {name!r}.{did_you_mean(name, columns)}")
        label = others.pop(name_key(self.label))
        ignored = set(map(name_key, self.ignore))
        inputs = [
            TreeInput(each.name, catalog.named(each) if each.categorical else None)
            for key, each in others.items()
            if key not in ignored
        ]
        if not any(each.names for each in inputs):
            raise InvalidInput(f"There is no column besides {self.label!r} to predict it from.")
        return label, inputs

    async def _label(self, sites: Consortium, column: Variable) -> TreeLabel:
        if self.positive is not None:
            two = await binary_column(sites, column, self.positive)
            numbers = {key: int(key in two.positive) for key in two.keys}
            return TreeLabel(column.name, ["other", two.meaning], numbers)
        classes = column.categorical or column.coded
        if self.task == "regression" or not (self.task or classes):
            catalog.refuse_text(column, "a label for regression")
            return TreeLabel(column.name, [], {})
        if not column.categorical:
            column = (await catalog.with_categories(sites, [column]))[column.name]
        labels = catalog.named(column)
        return TreeLabel(column.name, [*labels.values()], {key: n for n, key in enumerate(labels)})

    async def _start(self, sites: Consortium, label: TreeLabel) -> tuple[int, list[float], float]:
        """The rows that have a label, each output's best margin without trees, and its scale."""
        sums = await sites.sum(self.label_sums, label=label, centre=0.0)
        rows, (unnamed, *counts) = int(sums["rows"]), sums["classes"].tolist()
        catalog.refuse_unnamed(label.column, unnamed)
        if len(counts) == 2 and all(counts):
            return rows, [math.log(counts[1] / counts[0])], 1.0
        if len(counts) > 2:
            return rows, (np.log(counts) - np.log(counts).mean()).tolist(), 1.0
        if rows and not counts:
            mean = float(np.float32(sums["sum"] / rows))
            sums = await sites.sum(self.label_sums, label=label, centre=mean)
            if (deviation := math.sqrt(sums["squares"] / rows)) > 1e-6 * abs(mean):
                return rows, [mean], 2.0 ** round(math.log2(deviation))
        raise NotEstimable(f"{label.column!r} is the same in every row: there is nothing to fit.")

    async def _cuts(self, sites: Consortium, model: TreeEnsemble) -> list[NDArray[Any]]:
        async def count(starts: list[NDArray[Any]], shift: int) -> Integers:
            sums = await sites.sum(self.value_counts, model=model, starts=starts, shift=shift)
            return sums["counts"]

        found = await value_search.search(count, len(model.feature_names), np.float32, self.bins)
        return [values if len(values) else np.zeros(1, np.float32) for values, _ in found]


def _refuse_unmasked(table: SiteTable) -> None:
    if table.min_cell > 1:
        table.refuse("the histograms of trees have bins of single rows.")


def _tree(nodes: Nodes, root: int, cuts: Sequence[NDArray[Any]], shift: float) -> Tree:
    order, rows = [root], list[tuple[Any, ...]]()
    for place in order:
        feature, last, missing_left, left = nodes[place, :VALUE].astype(int).tolist()
        if not left:
            rows.append((-1, -1, 0, float(nodes[place, VALUE] + shift), 0, 0.0))
            continue
        cut = float(cuts[feature][last]) if last < len(cuts[feature]) else _ABOVE_ALL
        children = len(order), len(order) + 1
        rows.append((*children, feature, cut, missing_left, float(nodes[place, GAIN])))
        order += [left, left + 1]
    return Tree(*map(list, zip(*rows, strict=True)))
