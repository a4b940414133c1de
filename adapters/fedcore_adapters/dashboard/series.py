"""One number for each round, and a few hundred points that draw the same picture."""

from array import array
from bisect import bisect_left, bisect_right

import numpy as np

_BUCKETS = 200


class Series:
    def __init__(self) -> None:
        self.rounds = array("q")
        self.values = array("d")

    def put(self, round: int, value: float) -> None:
        """A round that is played again replaces itself and all later ones."""
        while self.rounds and self.rounds[-1] >= round:
            self.rounds.pop()
            self.values.pop()
        self.rounds.append(round)
        self.values.append(value)

    @property
    def last(self) -> float:
        return self.values[-1] if self.values else 0.0

    def outline(self, first: int, last: int) -> list[tuple[int, float]]:
        """The ends, and each bucket's lowest, highest and first not finite: no spike is lost."""
        span = slice(bisect_left(self.rounds, first), bisect_right(self.rounds, last))
        rounds, values = self.rounds[span], self.values[span]
        if len(values) <= 2 * _BUCKETS:
            return list(zip(rounds, values, strict=True))
        width = -(-len(values) // _BUCKETS)
        buckets = np.pad(np.array(values), (0, -len(values) % width), "edge").reshape(-1, width)
        finite, starts = np.isfinite(buckets), np.arange(0, buckets.size, width)
        picks = (
            starts + np.where(finite, buckets, np.inf).argmin(axis=1),
            starts + np.where(finite, buckets, -np.inf).argmax(axis=1),
            (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
            np.array([0, len(values) - 1]),
        )
        return [(rounds[index], values[index]) for index in np.unique(np.concatenate(picks))]
