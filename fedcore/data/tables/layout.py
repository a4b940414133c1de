"""From a file's rows to a table: the names, the data, and a note on each line that is neither."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from fedcore.data.tables import cells as spelling
from fedcore.data.tables import numerals
from fedcore.data.tables.delimited import Row
from fedcore.data.tables.header import Profile, find_header
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import TEXT, Origin, Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_HEAD_ROWS = 300
_CHUNK_CELLS = 1 << 18
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "mean", "average"}


def lay_out(
    source: str,
    rows: Iterable[Row],
    options: TableOptions,
    *,
    names: Collection[str],
    separator: str | None,
    notes: Sequence[str],
) -> Table:
    """Read `rows`, which were split at `separator`, or come from a workbook if that is None."""
    unit = "line" if separator else "row"
    rest = (row for row in rows if any(map(str.strip, row[1])))
    head = [(line, [cell.strip() for cell in cells]) for line, cells in islice(rest, _HEAD_ROWS)]
    if not head:
        raise InvalidInput(f"{source} is empty. Export it again.")
    profile = Profile([cells for _, cells in head])
    at = find_header(head, profile, names, options.header, source)
    start = _first_data_row(head, profile, at)
    aside = [row for index, row in enumerate(head[:start]) if index != at]
    header = None if at is None else head[at][1]
    body = _data_rows(chain(head[start:], rest), profile, header, aside)

    lines, blocks = [], []
    while chunk := list(islice(body, _CHUNK_CELLS // profile.width + 1)):
        lines += [line for line, _ in chunk]
        fitted = [_fit(row, profile, f"{source}, {unit}") for row in chunk]
        blocks.append(np.strings.strip(np.array(fitted, TEXT)))
    if not blocks:
        raise InvalidInput(f"{source} has no rows of data. Export it again.")
    columns = [np.concatenate([block[:, i] for block in blocks]) for i in range(profile.width)]

    notes = list(notes)
    if at is not None:
        header = _names(head[at], head[start:], profile, f"{source}, {unit}")
    if aside:
        skipped = [f"{unit} {n} ({next(filter(None, cells))[:30]!r})" for n, cells in aside]
        notes.append(f"{source}: skipped as not data: {listed(skipped)}.")
    decimal = _decimal_mark(head[start:], separator)
    return Table.of(Origin(source, np.array(lines), options, unit, decimal), header, columns, notes)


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


def _data_rows(
    rows: Iterable[Row], profile: Profile, header: list[str] | None, aside: list[Row]
) -> Iterator[Row]:
    """Leave out comments, repeats of the header, and remarks or totals below the last row."""
    maybe_footer: list[Row] = []
    for row in rows:
        cells = row[1]
        if cells == header or (len(cells) < profile.needed and cells[0].startswith("#")):
            aside.append(row)
        elif _could_be_footer(cells, profile):
            maybe_footer.append(row)
        else:
            yield from maybe_footer
            maybe_footer.clear()
            yield row
    aside += maybe_footer


def _could_be_footer(cells: list[str], profile: Profile) -> bool:
    if len(cells) == 1:
        return profile.needed > 1
    first = next(filter(None, cells))
    if len(cells) - cells.count("") == 1 and profile.filled > 2:
        return not spelling.readings(first)
    column = cells.index(first)
    is_total = first.strip(" :").casefold() in _TOTALS
    return is_total and column < profile.width and profile.counts[column][first.strip()] <= 1


def _fit(row: Row, profile: Profile, place: str) -> list[str]:
    line, cells = row
    if len(cells) == profile.width:
        return cells
    if len(cells) < profile.needed or any(map(str.strip, cells[profile.width :])):
        raise InvalidInput(
            f"{place} {line} has {len(cells)} cells where most rows have {profile.width}. "
            "Add the cells that it lacks, or put quotes around values that hold the separator."
        )
    return (cells + [""] * profile.width)[: profile.width]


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
    return _fit((line, [names[0].lstrip("# ") or names[0], *names[1:]]), profile, place)


def _decimal_mark(data: Sequence[Row], separator: str | None) -> str | None:
    cells = {cell for _, cells in data for cell in cells if len(cell) < 32}
    if mark := numerals.proven_mark(map(numerals.readings, cells)):
        return mark
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    has_commas = any("," in cell and numerals.readings(cell) for cell in cells)
    return "." if separator == "," or (separator != ";" and not has_commas) else None
