"""A table in memory: named columns of one length."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data import limits
from fedcore.data.tables import cells as spelling
from fedcore.data.tables.column import Column, Origin
from fedcore.data.tables.conversion import Cells, as_cells, as_texts
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput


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
        columns: Iterable[Cells],
        notes: Iterable[str] = (),
    ) -> Self:
        by_key = {}
        seen: Counter[str] = Counter()
        for index, cells in enumerate(columns):
            name = (spelling.tidy(names[index]) if names else "") or str(index + 1)
            seen[key := spelling.name_key(name)] += 1
            name += f" #{seen[key]}" if seen[key] > 1 else ""
            by_key[spelling.name_key(name)] = Column(
                name, cells, origin, bool(names and not names[index])
            )
        return cls(origin, by_key, names is not None, tuple(notes))

    @classmethod
    def of_values(cls, source: str, columns: Mapping[Any, Any], options: TableOptions) -> Self:
        """A table of typed values: an array or a list for each name."""
        return cls._of_pairs(source, list(columns.items()), options)

    @classmethod
    def of_frame(cls, source: str, frame: Any, options: TableOptions) -> Self:
        """A DataFrame's columns, of which two may have one name. Its index is not read."""
        pairs = list(
            frame.items() if hasattr(frame, "items") else ((n, frame[n]) for n in frame.columns)
        )
        table = cls._of_pairs(source, [(name, _values_of(each)) for name, each in pairs], options)
        columns = {
            key: replace(column, declared_codes=_declares_codes(series))
            for (key, column), (_, series) in zip(table.columns.items(), pairs, strict=False)
        }
        return replace(table, columns=columns)

    @classmethod
    def _of_pairs(
        cls, source: str, columns: Sequence[tuple[Any, Any]], options: TableOptions
    ) -> Self:
        limits.check_columns(source, len(columns))
        arrays = [as_cells(values) for _, values in columns]
        lengths = {len(array) for array in arrays}
        if len(lengths) != 1:
            raise InvalidInput(f"{source} must hold columns of one length, not {sorted(lengths)}.")
        origin = Origin(source, np.arange(1, lengths.pop() + 1), options, decimal=".")
        return cls.of(origin, [str(name) for name, _ in columns], arrays)

    @classmethod
    def of_names(cls, source: str, columns: Mapping[str, list[str]], options: TableOptions) -> Self:
        """A table of texts that mean what they say: "A" is not "a", and "NA" is not missing."""
        arrays = list(map(as_texts, columns.values()))
        origin = Origin(source, np.arange(1, len(arrays[0]) + 1), options, match="text")
        return cls.of(origin, list(columns), arrays)

    @classmethod
    def of_records(
        cls, source: str, records: Sequence[Mapping[Any, Any]], options: TableOptions
    ) -> Self:
        names = dict.fromkeys(name for record in records for name in record)
        limits.check_cells(source, len(records), len(names), filled=sum(map(len, records)))
        columns = {name: [record.get(name) for record in records] for name in names}
        return cls.of_values(source, columns, options)

    def __len__(self) -> int:
        return len(self.origin.lines)

    def take(self, rows: NDArray[np.bool_]) -> "Table":
        if rows.all():
            return self
        origin = replace(self.origin, lines=self.origin.lines[rows])
        numbers = np.flatnonzero(rows)
        columns = {
            k: replace(c, cells=c.cells.take(numbers), origin=origin)
            for k, c in self.columns.items()
        }
        return replace(self, origin=origin, columns=columns)


def _values_of(series: Any) -> Any:
    values = np.asarray(series)
    return values if values.dtype.kind in "iuf" else list(series)


def _declares_codes(series: Any) -> bool:
    """Whether it has pandas' dtype "category"."""
    return hasattr(getattr(series, "dtype", None), "categories")
