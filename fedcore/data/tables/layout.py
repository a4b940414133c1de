"""From a file's rows to a table: the names, the data, and a note on each line that is neither."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from pyarrow import compute as pc

from fedcore.data import limits
from fedcore.data.tables import cells as spelling
from fedcore.data.tables import numerals
from fedcore.data.tables.column import Origin
from fedcore.data.tables.grid import Grid, Row, fitted
from fedcore.data.tables.header import Profile, find_header
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_HEAD_ROWS, _HEAD_CELLS, _FEWEST_HEAD_ROWS = 300, 300_000, 20
_LONGEST_FOOTER = 100
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "mean", "average"}


def lay_out(
    source: str,
    rows: Iterable[Row],
    grid_of: Callable[[int], Grid],
    options: TableOptions,
    *,
    names: Collection[str],
    separator: str | None,
    notes: Sequence[str],
) -> Table:
    """The first `rows` show the layout, and `grid_of` gives all rows at that width.

    They were split at `separator`, or come from a workbook if that is None.
    """
    unit = "line" if separator else "row"
    head = _head(rows, source)
    profile = Profile([cells for _, cells in head])
    at = find_header(head, profile, names, options.header, source)
    start = _first_data_row(head, profile, at)
    if start == len(head):
        raise InvalidInput(f"{source} has no rows of data. Export it again.")

    grid = grid_of(profile.width)
    below = (grid.lines >= head[start][0]) & ~grid.blank
    skipped = _no_data(grid, below, profile, None if at is None else head[at][1])
    body = grid.take(below & ~skipped)
    if not len(body.lines):
        raise InvalidInput(f"{source} has no rows of data. Export it again.")
    if (misfits := (body.sizes < profile.needed) | (body.sizes > profile.width)).any():
        first = int(misfits.argmax())
        raise _misfit(f"{source}, {unit} {body.lines[first]}", int(body.sizes[first]), profile)
    header = None if at is None else _names(head[at], head[start:], profile, f"{source}, {unit}")

    aside = [row for index, row in enumerate(head[:start]) if index != at]
    count = len(aside) + int(skipped.sum())
    aside += map(grid.row, np.flatnonzero(skipped)[:8])
    shown = [f"{unit} {n} ({next(filter(None, cells), '')[:30]!r})" for n, cells in aside]
    notes = [*notes, *[f"{source}: skipped as not data: {listed(shown, of=count)}."] * bool(aside)]
    origin = Origin(source, body.lines, options, unit, _decimal_mark(head[start:], separator))
    return Table.of(origin, header, body.columns, notes)


def _head(rows: Iterable[Row], source: str) -> list[Row]:
    head, size = [], 0
    for line, cells in islice((row for row in rows if "".join(row[1]).strip()), _HEAD_ROWS):
        limits.check_columns(source, len(cells))
        head.append((line, [cell.strip() for cell in cells]))
        if (size := size + len(cells)) > _HEAD_CELLS and len(head) >= _FEWEST_HEAD_ROWS:
            break
    if not head:
        raise InvalidInput(f"{source} is empty. Export it again.")
    return head


def _first_data_row(head: Sequence[Row], profile: Profile, header: int | None) -> int:
    if header is not None:
        below = head[header + 1 : header + 2]
        return header + 1 + any(profile.is_units(cells) for _, cells in below)
    for index, (_, cells) in enumerate(head):
        # A title is narrow, but so is a row with many gaps, which still looks like data.
        is_data = profile.is_full(cells) or (
            sum(map(bool, cells)) > 1 and profile.likeness(cells) > 0
        )
        if is_data and (len(cells) >= profile.needed or profile.likeness(cells) > 0):
            return index
    return 0


def _no_data(
    grid: Grid, among: NDArray[np.bool_], profile: Profile, header: list[str] | None
) -> NDArray[np.bool_]:
    """Comments, repeats of the header, and remarks or totals below the last row."""
    found = among & (grid.sizes < profile.needed)
    if found.any():
        found &= np.asarray(pc.starts_with(grid.columns[0], "#"))
    if header is not None:
        repeats = among.copy()
        for column, name in zip(grid.columns, header, strict=False):
            if repeats.any():
                repeats &= np.asarray(pc.equal(column, name))
        found |= repeats
    others = np.flatnonzero(among & ~found)
    for index in others[grid.lines[others].argsort(kind="stable")][::-1][:_LONGEST_FOOTER]:
        if not _could_be_footer(grid.row(index)[1], profile):
            break
        found[index] = True
    return found


def _could_be_footer(cells: list[str], profile: Profile) -> bool:
    if len(cells) == 1:
        return profile.needed > 1
    first = next(filter(None, cells), "")
    if len(cells) - cells.count("") == 1 and profile.filled > 2:
        return not spelling.readings(first)
    column = cells.index(first)
    is_total = first.strip(" :").casefold() in _TOTALS
    return is_total and column < profile.width and profile.counts[column][first.strip()] <= 1


def _misfit(place: str, size: int, profile: Profile) -> InvalidInput:
    return InvalidInput(
        f"{place} has {size} cells where most rows have {profile.width}. "
        "Add the cells that it lacks, or put quotes around values that hold the separator."
    )


def _names(header: Row, data: Sequence[Row], profile: Profile, place: str) -> list[str]:
    line, names = header
    numbered = all(cells[0] == str(n) for n, (_, cells) in enumerate(data, start=1))
    if numbered and len(names) == profile.needed - 1:  # R leaves its row numbers unnamed
        names = ["", *names]
    if len(names) < profile.needed:
        raise InvalidInput(
            f"{place} {line} has {len(names)} cells where most rows have {profile.width}. If it "
            "is a title, set header=false. Otherwise name every column, or put quotes around "
            "values that hold the separator."
        )
    names, size = fitted([names[0].lstrip("# ") or names[0], *names[1:]], profile.width)
    if size > profile.width:
        raise _misfit(f"{place} {line}", size, profile)
    return names


def _decimal_mark(data: Sequence[Row], separator: str | None) -> str | None:
    cells = {cell for _, cells in data for cell in cells if len(cell) < 32}
    if mark := numerals.proven_mark(map(numerals.readings, cells)):
        return mark
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    has_commas = any("," in cell and numerals.readings(cell) for cell in cells)
    return "." if separator == "," or (separator != ";" and not has_commas) else None
