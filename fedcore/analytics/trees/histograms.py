"""A site's half of boosting: its binned rows, their margins, and histograms of their gradients.

One round's trees are rows of an array of nodes, which begins with a root for each output. A
question carries all rounds so far, so a site that has lost its margins can make them again.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedcore.analytics.arrays import Floats, Integers
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.trees.ensemble import TreeEnsemble

T = TypeVar("T")
Nodes: TypeAlias = NDArray[np.float32]
_Path: TypeAlias = tuple[tuple[int, ...], ...]
"""The splits from a root to a node, each with the side taken."""
_Place: TypeAlias = tuple[int, _Path]
"""A node's output and path."""

FEATURE, BIN, MISSING_LEFT, LEFT, VALUE, GAIN = range(6)
"""A node's fields. Bins up to `BIN` go to the node `LEFT`, and others to the next. A leaf has 0."""
UNIT = 2.0**24
"""Gradients are whole multiples of its inverse, so their sums are the same in any order."""

_BLOCK_ROWS = 1 << 16
_CACHED_CELLS = 1 << 17


class BinnedRows:
    """A feature's bin 0 is for missing values, and each cut is the least value of one more bin."""

    def __init__(
        self, table: SiteTable, model: TreeEnsemble, cuts: Sequence[Nodes], scale: float
    ) -> None:
        labels = model.label.read(table)
        known = np.flatnonzero(~np.isnan(labels))
        features = [each for column in model.inputs for each in column.features(table)]
        ones = np.ones(max(_CACHED_CELLS, len(features)))

        def block(rows: Integers) -> _RowBlock:
            return _RowBlock([x[rows] for x in features], labels[rows], cuts, model, scale, ones)

        self._threads, self._outputs = table.threads, model.label.outputs
        self._blocks = self._map(block, np.array_split(known, len(known) // _BLOCK_ROWS + 1))
        self._applied: Nodes = np.zeros((0, GAIN), np.float32)

    def answer(self, nodes: Nodes, starts: Integers, wanted: Sequence[int]) -> dict[str, Any]:
        """For the wanted nodes of the last round, which is still growing: the gradients and the
        Hessians in each bin of each feature. Also the loss before that round."""
        done = nodes[: starts[-1]]
        anew = not np.array_equal(done[: len(self._applied)], self._applied)
        first = np.searchsorted(starts, 0 if anew else len(self._applied))
        leaves = [
            [
                (at, node[VALUE])
                for node, at in zip(trees, self._places(trees), strict=True)
                if not node[LEFT]
            ]
            for trees in (nodes[start:end] for start, end in itertools.pairwise(starts[first:]))
        ]
        growing = self._places(nodes[starts[-1] :])

        def histograms(block: _RowBlock) -> Floats:
            block.advance(leaves, anew=anew or not len(self._applied))
            return np.array([block.histogram(*growing[node]) for node in wanted])

        sums = np.sum(self._map(histograms, self._blocks), 0).astype(np.int64)
        self._applied = done.copy()
        return {"sums": sums, "loss": sum(block.loss for block in self._blocks)}

    def _places(self, trees: Nodes) -> list[_Place]:
        places: dict[int, _Place] = {root: (root, ()) for root in range(self._outputs)}
        for node, (*split, left) in enumerate(trees[:, :VALUE].astype(int).tolist()):
            for side in (0, 1) if left else ():
                places[left + side] = places[node][0], (*places[node][1], (*split, side))
        return [places[node] for node in range(len(trees))]

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if min(self._threads, len(items)) == 1:
            return list(map(function, items))
        with ThreadPoolExecutor(self._threads, "fedcore-trees") as pool:
            return list(pool.map(function, items))


class _RowBlock:
    """Rows that one thread works on."""

    def __init__(
        self,
        features: Sequence[Nodes],
        labels: Floats,
        cuts: Sequence[Nodes],
        model: TreeEnsemble,
        scale: float,
        ones: Floats,
    ) -> None:
        self._model, self._scale, self._labels, self._ones = model, scale, labels, ones
        *firsts, self._size = itertools.accumulate((len(each) + 1 for each in cuts), initial=0)
        self._columns = [
            np.where(np.isnan(x), 0, np.searchsorted(own[1:], x, "right") + 1).astype(np.uint16)
            for x, own in zip(features, cuts, strict=True)
        ]
        self._bins = np.column_stack(self._columns) + np.array(
            firsts, np.min_scalar_type(self._size)
        )
        """For each row and feature, its place among the bins of all features."""
        self._margins = np.empty((model.label.outputs, len(labels)))
        self._gradients = np.empty((*self._margins.shape, 2))
        self._rows: dict[_Path, Integers] = {}
        self.loss = 0.0

    def advance(self, rounds: Sequence[Iterable[tuple[_Place, float]]], *, anew: bool) -> None:
        """Add each round's leaves to the margins."""
        if anew:
            self._margins[:] = self._model.start
        for leaves in rounds:
            for (output, path), value in leaves:
                self._margins[output][self._rows_of(path)] += value
            self._rows = {}
        if rounds:
            self._set_gradients()

    def histogram(self, output: int, path: _Path) -> Floats:
        """The product of the rows' one-hot bins with their gradients is one compiled loop."""
        sums, rows, width = np.zeros((self._size, 2)), self._rows_of(path), self._bins.shape[1]
        step = len(self._ones) // width
        for part in (rows[start : start + step] for start in range(0, len(rows), step)):
            bins = self._bins.take(part, 0).ravel().astype(np.int32)
            ends = np.arange(0, len(bins) + 1, width, dtype=np.int32)
            ones = self._ones[: len(bins)]
            one_hot = sparse.csc_array((ones, bins, ends), shape=(self._size, len(part)))
            sums += one_hot @ self._gradients[output].take(part, 0)
        return sums

    def _set_gradients(self) -> None:
        label = self._model.label
        predicted = label.predictions(self._margins)
        if not label.classes:
            errors = predicted - self._labels
            self.loss, hessians = float(np.square(errors).sum()), np.ones_like(errors)
        else:
            truth = self._labels == (np.arange(len(predicted))[:, None] if label.outputs > 1 else 1)
            errors = predicted - truth
            likelihood = predicted[truth] if label.outputs > 1 else 1 - np.abs(errors)
            self.loss = float(-np.log(np.maximum(likelihood, 1e-16)).sum())
            # Doubled for several classes, as in XGBoost, since all their trees move at once.
            hessians = predicted * (1 - predicted) * min(label.outputs, 2)
        self._gradients[..., 0] = np.rint(errors * (UNIT / self._scale))
        self._gradients[..., 1] = np.rint(hessians * UNIT)

    def _rows_of(self, path: _Path) -> Integers:
        if not path:
            return np.arange(len(self._labels))
        if path not in self._rows:
            rows, (feature, last, missing_left, _) = self._rows_of(path[:-1]), path[-1]
            bins = self._columns[feature].take(rows)
            left = bins <= last if missing_left else (bins <= last) & (bins > 0)
            for side, chosen in enumerate((left, ~left)):
                self._rows[*path[:-1], (*path[-1][:-1], side)] = rows.compress(chosen)
        return self._rows[path]
