"""A table in memory: columns of cells that know where they came from."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data.tables import cells as spelling
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput

TEXT = np.dtypes.StringDType()
_LARGEST = float(np.finfo(np.float32).max)


class Origin(msgspec.Struct, frozen=True):
    """Where rows came from, and how that place writes its values."""

    source: str
    lines: NDArray[np.int64]
    options: TableOptions
    unit: str = "row"
    decimal: str | None = None
    """The mark to assume in a column whose own numbers do not prove one."""

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"


class Column(msgspec.Struct, frozen=True, dict=True):
    name: str
    cells: NDArray[Any]
    """Text, or floats where the source had typed numbers."""
    origin: Origin

    @cached_property
    def texts(self) -> list[str]:
        values: list[Any] = self.cells.tolist()
        return values if self.cells.dtype == TEXT else list(map(spelling.as_text, values))

    @cached_property
    def keys(self) -> list[str]:
        """Each cell as a category, with "" for a missing one."""
        missing = spelling.MISSING | self._declared_missing()
        keys = {text: spelling.value_key(text) for text in set(self.texts)}
        return [key if (key := keys[text]) not in missing else "" for text in self.texts]

    @cached_property
    def wordy(self) -> NDArray[np.bool_]:
        """Which cells hold something that is neither a number, a date nor a sign for "missing"."""
        if self._plain is not None:
            return np.zeros(len(self.cells), bool)
        missing = spelling.NO_NUMBER | self._declared_missing()
        words = {
            text
            for text, found in self._readings.items()
            if not found and spelling.fold(text) not in missing
        }
        return np.array([text in words for text in self.texts], bool)

    @cached_property
    def has_number(self) -> NDArray[np.bool_]:
        """Which cells hold a number or a date."""
        if self._plain is not None:
            return ~np.isnan(self._plain)
        return np.array([bool(self._readings[text]) for text in self.texts], bool)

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
        declared = [spelling.readings(key).get(".", math.nan) for key in self._declared_missing()]
        # Adding zero turns -0.0 into 0.0, which differs from it only in its bytes.
        return np.where((np.abs(values) > _LARGEST) | np.isin(values, declared), np.nan, values) + 0

    def fault(self, row: int, problem: str) -> InvalidInput:
        value = self.texts[row][:60]
        return InvalidInput(f"{self.origin.place(row)}, column {self.name!r}: {value!r} {problem}.")

    def _declared_missing(self) -> set[str]:
        return {spelling.value_key(spelling.as_text(text)) for text in self.origin.options.missing}

    @cached_property
    def _plain(self) -> NDArray[np.float64] | None:
        """The quick way, for a column that holds nothing but plain numbers."""
        if self.cells.dtype != TEXT:
            return self.cells
        marks = "_" if (self.origin.options.decimal or self.origin.decimal) == "." else "_."
        # Python reads 1_2 as 12, and 1.234 may be a thousand and more.
        if any((np.strings.find(self.cells, mark) >= 0).any() for mark in marks):
            return None
        filled = self.cells.copy()
        for blank in ("", "?", "NA"):
            filled[filled == blank] = "nan"
        try:
            with np.errstate(over="ignore"):
                return filled.astype(np.float64)
        except ValueError:
            return None

    @cached_property
    def _readings(self) -> dict[str, dict[str, float]]:
        return {text: spelling.readings(text) for text in dict.fromkeys(self.texts)}

    def _resolved(self) -> NDArray[np.float64]:
        """Settle 1,234 and 01/02/2024 by the cells of the column that can be read one way only."""
        options = self.origin.options
        proven = {way for found in self._readings.values() if len(found) == 1 for way in found}
        marks, orders = proven & {".", ","} or {self.origin.decimal or ""}, proven - {".", ","}
        ways = {
            options.decimal or (marks.pop() if len(marks) == 1 else None),
            options.dates or (orders.pop() if len(orders) == 1 else None),
        }
        values = {}
        for text, found in self._readings.items():
            choices = {found[way] for way in found if way in ways} or set(found.values())
            if len(choices) > 1:
                raise self.fault(self.texts.index(text), _two_ways(found))
            values[text] = choices.pop() if choices else math.nan
        return np.array([values[text] for text in self.texts], np.float64)


def _two_ways(found: Mapping[str, float]) -> str:
    if "." in found:
        return (
            f"can mean {found['.']:g} or {found[',']:g}, and no other number settles it. "
            'Set decimal="." or decimal=","'
        )
    return (
        "can have the day or the month first, and no other date settles it. "
        'Set dates="day-first" or dates="month-first", or write dates like 2024-01-31'
    )


class Table(msgspec.Struct, frozen=True):
    origin: Origin
    columns: dict[str, Column]
    """By `name_key`, in the file's order. A column with no name goes by its number from 1."""
    named: bool
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        origin: Origin,
        names: Sequence[str] | None,
        columns: Iterable[NDArray[Any]],
        notes: Iterable[str] = (),
    ) -> Self:
        by_key = {}
        seen: Counter[str] = Counter()
        for index, cells in enumerate(columns):
            name = (spelling.tidy(names[index]) if names else "") or str(index + 1)
            seen[key := spelling.name_key(name)] += 1
            name += f" #{seen[key]}" if seen[key] > 1 else ""
            by_key[spelling.name_key(name)] = Column(name, cells, origin)
        return cls(origin, by_key, names is not None, tuple(notes))

    @classmethod
    def of_values(cls, source: str, columns: Mapping[Any, Any], options: TableOptions) -> Self:
        """A table of typed values: an array or a list for each name."""
        arrays = [_as_cells(values) for values in columns.values()]
        lengths = {len(array) for array in arrays}
        if len(lengths) != 1:
            raise InvalidInput(f"{source} must hold columns of one length, not {sorted(lengths)}.")
        origin = Origin(source, np.arange(1, lengths.pop() + 1), options, decimal=".")
        return cls.of(origin, [str(name) for name in columns], arrays)

    @classmethod
    def of_records(
        cls, source: str, records: Sequence[Mapping[Any, Any]], options: TableOptions
    ) -> Self:
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: [record.get(name) for record in records] for name in names}
        return cls.of_values(source, columns, options)

    def __len__(self) -> int:
        return len(self.origin.lines)

    def take(self, rows: NDArray[np.bool_]) -> "Table":
        if rows.all():
            return self
        origin = replace(self.origin, lines=self.origin.lines[rows])
        columns = {key: Column(c.name, c.cells[rows], origin) for key, c in self.columns.items()}
        return replace(self, origin=origin, columns=columns)


def _as_cells(values: Any) -> NDArray[Any]:
    kind = values.dtype.kind if isinstance(values, np.ndarray) else ""
    if kind == "f" or (kind in ("i", "u") and np.abs(values).max(initial=0) < 2**53):
        return np.asarray(values, np.float64)
    return np.array([spelling.as_text(value) for value in values], TEXT)
