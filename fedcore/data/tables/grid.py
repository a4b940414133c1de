"""All rows of a text file or a sheet as columns of text, before it is known which are data."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute as pc

Row: TypeAlias = tuple[int, list[str]]
"""A line number and the cells that start on that line."""
Texts: TypeAlias = Any
"""An Arrow array of strings, with no nulls and no blanks around a string."""

_CHUNK_CELLS = 1 << 18


class Grid(msgspec.Struct, frozen=True):
    """The rows are in any order."""

    lines: NDArray[np.int64]
    sizes: NDArray[np.int64]
    """How many cells each row had before it was cut or padded to the width."""
    columns: list[Texts]

    @classmethod
    def of_rows(cls, rows: Iterable[Row], width: int) -> Self:
        lines: list[int] = []
        sizes: list[int] = []
        chunks: list[list[Any]] = [[] for _ in range(width)]
        filled = (row for row in rows if "".join(row[1]).strip())
        while chunk := list(islice(filled, _CHUNK_CELLS // width + 1)):
            cells, own_sizes = zip(*(fitted(cells, width) for _, cells in chunk), strict=True)
            lines += [line for line, _ in chunk]
            sizes += own_sizes
            for column, values in zip(chunks, zip(*cells, strict=True), strict=True):
                column.append(pc.utf8_trim_whitespace(pa.array(values, pa.large_string())))
        columns = [pa.chunked_array(column, pa.large_string()) for column in chunks]
        return cls(np.array(lines, np.int64), np.array(sizes, np.int64), columns)

    def __add__(self, other: "Grid") -> "Grid":
        pairs = zip(self.columns, other.columns, strict=True)
        return Grid(
            np.concatenate([self.lines, other.lines]),
            np.concatenate([self.sizes, other.sizes]),
            [pa.chunked_array(a.chunks + b.chunks, pa.large_string()) for a, b in pairs],
        )

    @property
    def blank(self) -> NDArray[np.bool_]:
        blank = self.sizes <= len(self.columns)
        for column in self.columns:
            if blank.any():
                blank &= np.asarray(pc.binary_length(column)) == 0
        return blank

    def row(self, index: int) -> Row:
        cells = [column[index].as_py() for column in self.columns[: self.sizes[index]]]
        return int(self.lines[index]), cells

    def take(self, chosen: NDArray[np.bool_]) -> "Grid":
        """The chosen rows in the order of their lines."""
        rows = np.flatnonzero(chosen)
        rows = rows[self.lines[rows].argsort(kind="stable")]
        if len(rows) and (np.diff(rows) == 1).all():
            columns = [column.slice(rows[0], len(rows)) for column in self.columns]
        else:
            columns = [column.take(rows) for column in self.columns]
        return Grid(self.lines[rows], self.sizes[rows], columns)


def fitted(cells: list[str], width: int) -> tuple[list[str], int]:
    """`width` cells, and how many there were. Empty ones past the width do not count."""
    if len(cells) == width:
        return cells, width
    size = len(cells) if "".join(cells[width:]).strip() else min(len(cells), width)
    return (cells + [""] * width)[:width], size
