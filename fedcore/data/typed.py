"""A table as named, typed columns, for statistics rather than for a model."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data.codes import match_of
from fedcore.data.inference import holds_numbers
from fedcore.data.schema.mapping import ColumnMap
from fedcore.data.tables.column import Column
from fedcore.data.tables.formats import read_table
from fedcore.data.tables.matching import find_column
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.targets import spellings
from fedcore.errors import InvalidInput


class Categories(msgspec.Struct, frozen=True):
    """A column of text."""

    values: tuple[str, ...]
    """Each category in its usual spelling, numbers first and in order."""
    keys: tuple[str, ...]
    """The same without case and spacing, by which to match the categories of two tables."""
    codes: NDArray[np.int64]
    """For each row an index into `values`, or -1 where it is missing."""


class TypedTable(msgspec.Struct, frozen=True):
    columns: dict[str, NDArray[np.float64] | Categories]
    """Numbers have NaN where they are missing, and dates are days."""
    rows: int
    notes: tuple[str, ...]


def read_columns(
    source: Any,
    names: Sequence[str] | None = None,
    *,
    categorical: Collection[str] = (),
    table: TableOptions | None = None,
    column_map: ColumnMap | None = None,
) -> TypedTable:
    """The columns `names` of a file, a DataFrame or a `Table`; by default all."""
    found = _table_of(source, names or (), table or TableOptions())
    if column_map is not None:
        column_map.check_sources(found)
        found = column_map.apply(found)
    if names is None:
        wanted = {column.name: key for key, column in found.columns.items()}
    else:
        wanted = {name: find_column(found, name) for name in names}
    coded = {find_column(found, name, "categorical") for name in categorical}
    notes = list(found.notes)
    columns = {n: _typed(found.columns[key], key in coded, notes) for n, key in wanted.items()}
    return TypedTable(columns, len(found), tuple(notes))


def read_text(source: Any, name: str | int, *, table: TableOptions | None = None) -> list[str]:
    """One column's cells as they are written."""
    found = _table_of(source, [str(name)], table or TableOptions())
    return found.columns[find_column(found, name, "id")].texts.tolist()


def _table_of(source: Any, names: Sequence[str], options: TableOptions) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, str | PathLike):
        return read_table(Path(source).expanduser(), options, names)
    if hasattr(source, "columns"):
        return Table.of_frame("The table", source, options)
    raise InvalidInput(f"A table is a path or a DataFrame, not a {type(source).__name__}.")


def _typed(column: Column, coded: bool, notes: list[str]) -> NDArray[np.float64] | Categories:
    coded = coded or column.declared_codes
    if not coded and (holds_numbers([column]) or not column.keys.filled.any()):
        return column.numbers
    spelled = spellings([column], match := match_of([column]), notes)
    spelled.pop("", None)
    codes = column.keys_by(match).numbered({key: place for place, key in enumerate(spelled)})
    return Categories(tuple(spelled.values()), tuple(spelled), codes)
