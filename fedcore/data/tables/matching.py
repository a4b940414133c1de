"""The same column in several tables: by name where they have names, by position otherwise."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from fedcore.data.tables.cells import name_key
from fedcore.data.tables.column import Column
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput
from fedcore.settings.checks import did_you_mean


def key_in(table: Table, wanted: str | int) -> str | None:
    """The key of the column that a user named, or numbered from 1, if the table has it."""
    keys, key = list(table.columns), name_key(str(wanted))
    if isinstance(wanted, str) and key in table.columns:
        return key
    return keys[int(key) - 1] if key.isdecimal() and 1 <= int(key) <= len(keys) else None


def find_column(table: Table, wanted: str | int, role: str = "") -> str:
    """`key_in`, but a column that is not there, or is there twice, is an error."""
    if (key := key_in(table, wanted)) is not None:
        if isinstance(wanted, str) and name_key(f"{wanted} #2") in table.columns:
            raise InvalidInput(
                f"{table.origin.source} has two columns named {wanted!r}. Rename one of them."
            )
        return key
    names = (column.name for column in table.columns.values())
    hint = "" if name_key(str(wanted)).isdecimal() else did_you_mean(wanted, names)
    purpose = role and f" for `{role}`"
    raise InvalidInput(
        f"{table.origin.source} has no column {wanted!r}{purpose}.{hint} {choices(table)}"
    )


def choices(table: Table) -> str:
    """A sentence on how the table's columns can be named."""
    numbers = f"a number from 1 to {len(table.columns)}"
    if not table.named:
        return f"It has no header, so give {numbers}; if it has one, set header=true."
    names = listed((repr(column.name) for column in table.columns.values()), limit=30)
    return f"Its columns are {names}; give a name, or {numbers}."


def by_position(table: Table, names: Sequence[str], model: str) -> Table:
    """`table` with the column `names` of `model`. Empty columns at the end do not count."""
    columns = list(table.columns.values())
    if len(columns) < len(names) or not all(column.empty for column in columns[len(names) :]):
        raise InvalidInput(
            f"{table.origin.source} has {len(columns)} columns and {model} has {len(names)}. "
            "Without a header, columns are matched by position: add headers, or leave a file out."
        )
    renamed = {name_key(n): replace(c, name=n) for n, c in zip(names, columns, strict=False)}
    return replace(table, columns=renamed)


def name_alike(tables: Sequence[Table]) -> tuple[list[Table], Table]:
    """The tables with names for all columns, and the one that lent its names to the others."""
    narrowest = min(tables, key=lambda table: len(table.columns))
    model = next((table for table in tables if table.named), narrowest)
    names = [column.name for column in model.columns.values()]
    while names and names[-1].isdecimal() and model.columns[name_key(names[-1])].empty:
        names.pop()
    return [t if t.named else by_position(t, names, model.origin.source) for t in tables], model


def shared_columns(tables: Sequence[Table], notes: list[str]) -> dict[str, list[Column]]:
    """Each column that most tables have, from every table; one that lacks it has it empty."""
    counts = Counter(key for table in tables for key in table.columns)
    names = {key: c.name for table in reversed(tables) for key, c in table.columns.items()}
    shared = [key for key, count in counts.items() if count > len(tables) / 2]
    if rare := [repr(names[key]) for key in counts if counts[key] <= len(tables) / 2]:
        notes.append(f"Left out, as too few of the files have them: {listed(rare)}.")
    for table in tables:
        if lacking := [repr(names[key]) for key in shared if key not in table.columns]:
            notes.append(f"{table.origin.source} lacks {listed(lacking)}: counted as missing.")
    return {
        key: [
            table.columns[key]
            if key in table.columns
            else Column(names[key], np.full(len(table), np.nan), table.origin)
            for table in tables
        ]
        for key in shared
    }
