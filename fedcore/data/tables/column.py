"""One column of cells that know where they came from, read as numbers or as categories."""

import math
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data.tables import cells as spelling
from fedcore.data.tables import conversion
from fedcore.data.tables.conversion import WAYS, Cells
from fedcore.data.tables.factor import Factor
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput
from fedcore.seeds import numpy_generator

_LARGEST = float(np.finfo(np.float32).max)
_SAMPLE_ROWS = 10_000


class Origin(msgspec.Struct, frozen=True):
    """Where rows came from, and how that place writes its values."""

    source: str
    lines: NDArray[np.int64]
    options: TableOptions
    unit: str = "row"
    decimal: str | None = None
    """The mark to assume in a column whose own numbers do not prove one."""
    match: spelling.Match = "value"

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"


class Column(msgspec.Struct, frozen=True, dict=True):
    name: str
    cells: Cells
    origin: Origin
    nameless: bool = False
    """Whether the header has a gap here, as pandas and R leave above their row numbers."""
    declared_codes: bool = False
    """Whether a DataFrame's dtype says that these numbers are categories."""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def typed(self) -> bool:
        """Whether the source had numbers, which have no spelling."""
        return isinstance(self.cells, np.ndarray)

    @property
    def empty(self) -> bool:
        return not any(self.sample.texts.levels) and not any(self.texts.levels)

    def where(self, chosen: NDArray[np.bool_]) -> "Column":
        return self._take(np.flatnonzero(chosen))

    @property
    def sample(self) -> "Column":
        """The column, or 10,000 of its rows, which are enough to tell what kind it is."""
        return self if len(self) <= _SAMPLE_ROWS else self._sample

    @cached_property
    def texts(self) -> Factor:
        if isinstance(self.cells, np.ndarray):
            values, codes = np.unique(self.cells, return_inverse=True)
            return Factor(list(map(spelling.as_text, values.tolist())), codes)
        return Factor(self._distinct[0].to_pylist(), self._distinct[1])

    @cached_property
    def keys(self) -> Factor:
        """Each cell as a category, with "" for a missing one."""
        return self._keys(self.origin.match)

    def keys_by(self, match: spelling.Match) -> Factor:
        return self.keys if match == self.origin.match else self._keys(match)

    @cached_property
    def wordy(self) -> NDArray[np.bool_]:
        """Which cells hold something that is neither a number, a date nor a sign for "missing"."""
        if self._plain is not None:
            return np.zeros(len(self), bool)
        distinct, codes = self._distinct
        missing = spelling.NO_NUMBER | self._declared_missing
        words = ~self._readable
        words[words] = [spelling.fold(t) not in missing for t in distinct.filter(words).to_pylist()]
        return words[codes]

    @cached_property
    def has_number(self) -> NDArray[np.bool_]:
        """Which cells hold a number or a date."""
        if self._plain is not None:
            return ~np.isnan(self._plain)
        return self._readable[self._distinct[1]]

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each cell as a number, with NaN for a missing one. Words are an error."""
        if self.wordy.any():
            raise self.fault(
                int(self.wordy.argmax()),
                "is not a number like the rest of the column. Correct it, or list it in "
                "`missing`, or list the column in `categorical` or `ignore`",
            )
        values = self._plain if self._plain is not None else self._resolved()
        declared = [spelling.readings(key).get(".", math.nan) for key in self._declared_missing]
        # Adding zero turns -0.0 into 0.0, which differs from it only in its bytes.
        return np.where((np.abs(values) > _LARGEST) | np.isin(values, declared), np.nan, values) + 0

    def fault(self, row: int, problem: str) -> InvalidInput:
        value = self.texts[row][:60]
        return InvalidInput(f"{self.origin.place(row)}, column {self.name!r}: {value!r} {problem}.")

    @cached_property
    def _sample(self) -> "Column":
        return self._take(sample_rows(len(self)))

    def _take(self, rows: NDArray[np.int64]) -> "Column":
        origin = replace(self.origin, lines=self.origin.lines[rows])
        return replace(self, cells=self.cells.take(rows), origin=origin)

    def _keys(self, match: spelling.Match) -> Factor:
        missing = spelling.MISSING | self._declared_missing

        def key(text: str) -> str:
            found = spelling.value_key(text)
            return "" if found in missing else spelling.code_key(text) if match == "code" else found

        return self.texts if match == "text" else self.texts.map(key)

    @property
    def _declared_missing(self) -> set[str]:
        return {spelling.value_key(spelling.as_text(text)) for text in self.origin.options.missing}

    @cached_property
    def _plain(self) -> NDArray[np.float64] | None:
        if isinstance(self.cells, np.ndarray):
            return self.cells
        mark = self.origin.options.decimal or self.origin.decimal
        return conversion.plain_numbers(self.cells, mark)

    @cached_property
    def _distinct(self) -> tuple[Any, NDArray[np.int64]]:
        """The distinct texts, and for each row an index into them."""
        encoded = pa.chunked_array(self.cells.dictionary_encode()).combine_chunks()  # type: ignore[union-attr]
        return encoded.dictionary, np.asarray(encoded.indices, np.int64)

    @cached_property
    def _readings(self) -> NDArray[np.float64]:
        return conversion.readings(self._distinct[0])

    @property
    def _readable(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self._readings).all(axis=0))

    def _resolved(self) -> NDArray[np.float64]:
        """Settle 1,234 and 01/02/2024 by the cells of the column that can be read one way only."""
        options, found, codes = self.origin.options, self._readings, self._distinct[1]
        readable = ~np.isnan(found)
        single = readable[:, readable.sum(axis=0) == 1]
        proven = {way for way, cells in zip(WAYS, single, strict=True) if cells.any()}
        marks, orders = proven & {".", ","} or {self.origin.decimal or ""}, proven - {".", ","}
        ways = {
            options.decimal or (marks.pop() if len(marks) == 1 else None),
            options.dates or (orders.pop() if len(orders) == 1 else None),
        }
        chosen = np.fmax.reduce(found[[way in ways for way in WAYS]], initial=np.nan)
        high = np.fmax.reduce(found)
        if (open_rows := (np.isnan(chosen) & (np.fmin.reduce(found) < high))[codes]).any():
            row = int(open_rows.argmax())
            raise self.fault(row, _two_ways(*found[:2, codes[row]]))
        return np.asarray(np.where(np.isnan(chosen), high, chosen), np.float64)[codes]


def sample_rows(count: int) -> NDArray[np.int64]:
    """All row numbers, or 10,000 that are the same in every run, in ascending order."""
    if count <= _SAMPLE_ROWS:
        return np.arange(count)
    return np.sort(numpy_generator(0, "sample").choice(count, _SAMPLE_ROWS, replace=False))


def _two_ways(with_point: float, with_comma: float) -> str:
    if not math.isnan(with_point):
        return (
            f"can mean {with_point:g} or {with_comma:g}, and no other number settles it. "
            'Set decimal="." or decimal=","'
        )
    return (
        "can have the day or the month first, and no other date settles it. "
        'Set dates="day-first" or dates="month-first", or write dates like 2024-01-31'
    )
