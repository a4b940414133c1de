"""The coordinator's half of boosting: growing one round's trees, a level at a time."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np
from msgspec import Struct

from fedcore.analytics.arrays import Floats, Integers
from fedcore.analytics.trees.histograms import (
    BIN,
    FEATURE,
    GAIN,
    LEFT,
    MISSING_LEFT,
    UNIT,
    VALUE,
    Nodes,
)

_LEAST_GAIN = 1e-6


class Split(Struct, frozen=True):
    feature: int
    last_bin: int
    missing_left: bool
    gain: float
    sides: tuple[Integers, Integers]


class TreeGrower(Struct, frozen=True, kw_only=True):
    sizes: Sequence[int]
    """Each feature's bins, with the one for missing values."""
    outputs: int
    scale: float
    """The unit of the gradients."""
    depth: int
    learning_rate: float
    l2: float
    min_child_weight: float
    min_gain: float

    async def grow(self, ask: Callable[[Nodes, list[int]], Awaitable[Integers]]) -> Nodes:
        """Of two siblings, sites are asked for the lighter, and the other is the parent's rest."""
        roots = list(range(self.outputs))
        level = dict(enumerate(await ask(np.zeros((self.outputs, GAIN + 1), np.float32), roots)))
        nodes = [self._leaf(each[: self.sizes[0]].sum(0)) for each in level.values()]
        for depth in range(1, self.depth + 1):
            wanted = {}
            for place, histogram in level.items():
                if (split := self._best_split(histogram)) is not None:
                    fields = (split.feature, split.last_bin, split.missing_left, len(nodes))
                    nodes[place][[FEATURE, BIN, MISSING_LEFT, LEFT]] = fields
                    nodes[place][GAIN] = min(split.gain * self.scale**2, 1e38)
                    lighter = int(split.sides[1][1] < split.sides[0][1])
                    wanted[len(nodes) + lighter] = len(nodes) + 1 - lighter, histogram
                    nodes += map(self._leaf, split.sides)
            if not wanted or depth == self.depth:
                break
            level = dict(zip(wanted, await ask(np.array(nodes), list(wanted)), strict=True))
            level |= {other: parent - level[place] for place, (other, parent) in wanted.items()}
        return np.array(nodes)

    def _leaf(self, sums: Integers) -> Nodes:
        node, (gradient, hessian) = np.zeros(GAIN + 1, np.float32), sums / UNIT
        if hessian > 0 and hessian >= self.min_child_weight:
            node[VALUE] = -self.learning_rate * self.scale * gradient / (hessian + self.l2)
        return node

    def _best_split(self, histogram: Integers) -> Split | None:
        """A tie goes as in XGBoost: to the first feature; then to missing values on the right and
        the lowest cut, or else on the left and the highest."""
        dense = np.zeros((len(self.sizes), width := max(self.sizes), 2), np.int64)
        dense[np.arange(width) < np.array(self.sizes)[:, None]] = histogram
        total, with_missing = dense[0].sum(0), dense.cumsum(1)
        left = np.concatenate([with_missing - dense[:, :1], with_missing[:, ::-1]], 1)
        gains = self._score(left) + self._score(total - left)
        feature, place = map(int, np.unravel_index(gains.argmax(), gains.shape))
        if gains[feature, place] == -np.inf:
            return None
        gain = float(gains[feature, place] - self._score(total))
        if gain <= max(_LEAST_GAIN, self.min_gain / self.scale**2):
            return None
        sides = left[feature, place], total - left[feature, place]
        return Split(feature, min(place, 2 * width - 1 - place), place >= width, gain, sides)

    def _score(self, sums: Integers) -> Floats:
        gradient, hessian = sums[..., 0] / UNIT, sums[..., 1] / UNIT
        allowed = hessian >= max(self.min_child_weight, 1 / UNIT)
        return np.where(allowed, gradient**2 / np.maximum(hessian + self.l2, 1 / UNIT), -np.inf)
