"""How one column of a table becomes some of a model's inputs."""

import re
from typing import TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data.normalizers import Normalizer
from fedcore.data.tables.cells import Match
from fedcore.data.tables.column import Column

# Chinese and Japanese put no spaces between words, so there each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class Number(msgspec.Struct, frozen=True, tag="number"):
    """A normalized number or date. A missing one becomes `fill`, and sets a flag if `flagged`."""

    column: str
    normalizer: Normalizer
    fill: float
    flagged: bool

    @property
    def names(self) -> list[str]:
        return [self.column, f"{self.column} is missing"][: 1 + self.flagged]

    def encode(self, column: Column, out: NDArray[np.float32]) -> None:
        missing = np.isnan(column.numbers)
        out[:, 0] = self.normalizer(np.where(missing, self.fill, column.numbers))
        if self.flagged:
            out[:, 1] = missing


class Category(msgspec.Struct, frozen=True, omit_defaults=True, tag="category"):
    """One input for each known value. A missing or new value sets none."""

    column: str
    values: tuple[str, ...]
    match: Match = "value"

    @property
    def names(self) -> list[str]:
        return [f"{self.column} = {value}" for value in self.values]

    def encode(self, column: Column, out: NDArray[np.float32]) -> None:
        places = {value: place for place, value in enumerate(self.values)}
        found = column.keys_by(self.match).numbered(places)
        out[found >= 0, found[found >= 0]] = 1


class Words(msgspec.Struct, frozen=True, tag="words"):
    """Free text, as one input for each known word: 1 if the text holds it."""

    column: str
    values: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [f"{self.column} has {word}" for word in self.values]

    def encode(self, column: Column, out: NDArray[np.float32]) -> None:
        places = {word: place for place, word in enumerate(self.values)}
        for row, text in enumerate(column.keys.tolist()):
            out[row, [places[word] for word in words(text) if word in places]] = 1


Feature: TypeAlias = Number | Category | Words


def words(text: str) -> set[str]:
    return set(_WORD.findall(text))
