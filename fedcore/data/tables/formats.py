"""One table from one file. The first bytes tell the format, since suffixes often do not."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from fedcore.data.files import UNICODE, decoded, read_bytes
from fedcore.data.tables.cells import as_text, name_key
from fedcore.data.tables.delimited import find_separator, split_rows
from fedcore.data.tables.layout import lay_out
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, MissingExtra

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(path: Path, options: TableOptions, names: Collection[str] = ()) -> Table:
    """`names` are columns that the table should have, which helps to find its header."""
    data, source = read_bytes(path), str(path)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:64]):
        return _read_parquet(data, source, options)
    if data.startswith(_WORKBOOKS):
        return _read_workbook(data, source, options, names)
    text, encoding = decoded(data, source, options.encoding)
    data, guessed = text.encode(errors="replace"), not (options.encoding or encoding in UNICODE)
    notes = [f"{source} is not UTF-8 and was read as {encoding}; see `encoding`."] * guessed
    if {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}:
        return _read_json(data, source, options)
    data = data.removesuffix(b"\x1a")  # the end-of-file mark of DOS programs
    separator = options.separator or find_separator(data, source)
    rows = split_rows(data, separator, source)
    return lay_out(source, rows, options, names=names, separator=separator, notes=notes)


def arrow_columns(table: Any) -> dict[str, Any]:
    """The columns of an Arrow table, as arrays where they hold numbers and as lists otherwise."""
    from pyarrow import types

    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        numeric = types.is_floating(column.type) or types.is_integer(column.type)
        if not name.startswith("__index_level_"):  # pandas' own row numbers
            columns[name] = column.to_numpy() if numeric else column.to_pylist()
    return columns


def _read_parquet(data: bytes, source: str, options: TableOptions) -> Table:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise MissingExtra.of(f"Reading {source}", "tables") from None
    try:
        table = parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False)
        columns = arrow_columns(table)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InvalidInput(
            f"{source} is a damaged Parquet file ({error}). Copy it again."
        ) from None
    return Table.of_values(source, columns, options)


def _read_json(data: bytes, source: str, options: TableOptions) -> Table:
    try:
        if data.lstrip().startswith(b"["):
            records = msgspec.json.decode(data, type=list[dict[str, Any]])
        else:
            records = msgspec.json.Decoder(dict[str, Any]).decode_lines(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(
            f"{source} must hold a JSON list of objects, or one object a line: {error}."
        ) from None
    return Table.of_records(source, records, options)


def _read_workbook(
    data: bytes, source: str, options: TableOptions, names: Collection[str]
) -> Table:
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise MissingExtra.of(f"Reading {source}", "tables") from None
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise InvalidInput(
            f"{source} cannot be opened as a workbook ({error}). Unpack it if it is an archive, "
            "or save it again with no password."
        ) from None
    title = _choose_sheet(sheets, source, options.sheet, names)
    sheet = sheets[title]
    first = sheet.start[0] + 1 if sheet.start else 1
    rows = ((n, list(map(as_text, cells))) for n, cells in enumerate(sheet.to_python(), first))
    notes = [f"{source}: read the sheet {title!r}; see `sheet`."] if len(sheets) > 1 else []
    return lay_out(source, rows, options, names=names, separator=None, notes=notes)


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
