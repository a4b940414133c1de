"""A column of text as its distinct values, so that Python sees each once, whatever the rows."""

from collections import Counter
from collections.abc import Callable, Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray


class Factor(msgspec.Struct, frozen=True):
    levels: list[str]
    """Each occurs in some row."""
    codes: NDArray[np.int64]
    """For each row an index into `levels`."""

    def __getitem__(self, row: int) -> str:
        return self.levels[int(self.codes[row])]

    def tolist(self) -> list[str]:
        return list(map(self.levels.__getitem__, self.codes.tolist()))

    def map(self, function: Callable[[str], str]) -> "Factor":
        places: dict[str, int] = {}
        moved = [places.setdefault(function(level), len(places)) for level in self.levels]
        return Factor(list(places), np.array(moved, np.int64)[self.codes])

    def numbered(self, numbers: Mapping[str, int]) -> NDArray[np.int64]:
        """Each row's number, or -1 if `numbers` lacks its value."""
        return np.array([numbers.get(level, -1) for level in self.levels], np.int64)[self.codes]

    @property
    def filled(self) -> NDArray[np.bool_]:
        return self.numbered({"": 0}) < 0

    def counts(self, rows: NDArray[np.bool_] | None = None) -> Counter[str]:
        counts = np.bincount(self.codes if rows is None else self.codes[rows]).tolist()
        return Counter({level: n for level, n in zip(self.levels, counts, strict=False) if n})
