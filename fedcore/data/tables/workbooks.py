"""The table in a workbook."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from functools import partial, reduce
from typing import Any

from fedcore.data import limits
from fedcore.data.files import ZIP_DAMAGE
from fedcore.data.tables.cells import as_text, name_key
from fedcore.data.tables.grid import Grid, Row
from fedcore.data.tables.layout import lay_out
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, MissingExtra

# The place of a cell whose tag does not close itself, as that of an empty one does.
_FILLED_CELL = re.compile(
    rb"""[<:]c\s(?:[^<>]*\s)?r=["']([A-Za-z]{1,9})(\d{1,12})["'][^<>/]*+(?!/)"""
)


def read_workbook(data: bytes, source: str, options: TableOptions, names: Collection[str]) -> Table:
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise MissingExtra.of(f"Reading {source}", "tables") from None
    try:
        if data.startswith(b"PK"):
            _measure(data, source)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except (CalamineError, *ZIP_DAMAGE) as error:
        raise InvalidInput(
            f"{source} cannot be opened as a workbook ({error}). Unpack it if it is an archive, "
            "or save it again with no password."
        ) from None
    title = _choose_sheet(sheets, source, options.sheet, names)
    sheet = sheets[title]
    first = sheet.start[0] + 1 if sheet.start else 1
    values = sheet.to_python()

    def rows() -> Iterator[Row]:
        return ((n, list(map(as_text, cells))) for n, cells in enumerate(values, first))

    notes = [f"{source}: read the sheet {title!r}; see `sheet`."] if len(sheets) > 1 else []
    grid_of = partial(Grid.of_rows, rows())
    return lay_out(source, rows(), grid_of, options, names=names, separator=None, notes=notes)


def _measure(data: bytes, source: str) -> None:
    """Refuse an .xlsx sheet that is too large. The extent of other workbooks is not checked.

    calamine keeps a sheet as a full rectangle, and ends the process if that does not fit.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        limits.check_unpacked(source, sum(each.file_size for each in members), len(data))
        for member in members:
            rows = columns = filled = 0
            with archive.open(member) as file:  # Reading it also holds it to its declared size.
                rest = b""
                while piece := file.read(1 << 22):
                    text, _, tail = (rest + piece).rpartition(b">")
                    rest = tail[-1000:]
                    if places := _FILLED_CELL.findall(text):
                        letters, numbers = map(set, zip(*places, strict=True))
                        rows = max(rows, *map(int, numbers))
                        columns = max(columns, *map(_column_number, letters))
                        filled += len(places)
            limits.check_cells(f"A sheet of {source}", rows, columns, filled=filled)


def _column_number(letters: bytes) -> int:
    """1 for A, and 27 for AA."""
    return reduce(lambda number, letter: 26 * number + letter - ord("@"), letters.upper(), 0)


def _choose_sheet(
    sheets: dict[str, Any], source: str, wanted: str | int | None, names: Collection[str]
) -> str:
    titles = listed(map(repr, sheets))
    if wanted is not None:
        by_number = {str(number): title for number, title in enumerate(sheets, start=1)}
        known = by_number | {name_key(title): title for title in sheets}
        if name_key(str(wanted)) not in known:
            raise InvalidInput(f"{source} has no sheet {wanted!r}. Its sheets are {titles}.")
        return known[name_key(str(wanted))]
    expected = {name_key(name) for name in names if not name.isdecimal()}

    def naming_row(sheet: Any) -> list[str]:
        rows = ([name_key(as_text(cell)) for cell in row] for row in sheet.to_python(nrows=50))
        return next((row for row in rows if expected.intersection(row)), [])

    filled = [title for title, sheet in sheets.items() if sheet.start] or list(sheets)
    headers = {title: naming_row(sheets[title]) for title in filled}
    candidates = [title for title in filled if headers[title]] or filled
    best = max(candidates, key=lambda title: sheets[title].height * sheets[title].width)
    alike = (headers[best], sheets[best].width)
    if sum((headers[title], sheets[title].width) == alike for title in candidates) > 1:
        raise InvalidInput(
            f"Several sheets of {source} look like the table ({titles}). "
            "Set `sheet`, or save each as a file of its own to make it a client."
        )
    return best
