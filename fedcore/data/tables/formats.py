"""One table from one file. The first bytes tell the format, since suffixes often do not."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import compute as pc

from fedcore.data import limits
from fedcore.data.files import UNICODE, decoded, read_bytes
from fedcore.data.tables.delimited import DelimitedText, find_separator
from fedcore.data.tables.layout import lay_out
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.tables.workbooks import read_workbook
from fedcore.errors import InvalidInput

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@limits.within_memory()
def read_table(path: Path, options: TableOptions, names: Collection[str] = ()) -> Table:
    """`names` are columns that the table should have, which helps to find its header."""
    return parse_table(read_bytes(path), path, options, names)


def parse_table(data: bytes, path: Path, options: TableOptions, names: Collection[str]) -> Table:
    if data.startswith(_WORKBOOKS):
        return read_workbook(data, str(path), options, names)
    table = _read_without_sheets(data, path, options, names)
    if options.sheet is None:
        return table
    note = f"{path} is no workbook, so `sheet` has no effect on it."
    return msgspec.structs.replace(table, notes=(*table.notes, note))


def _read_without_sheets(
    data: bytes, path: Path, options: TableOptions, names: Collection[str]
) -> Table:
    source = str(path)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:64]):
        return _read_parquet(data, source, options)
    data, notes = _as_utf8(data, source, options.encoding)
    if is_json(path):
        return _read_json(data, source, options)
    data = data.removesuffix(b"\x1a")  # the end-of-file mark of DOS programs
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    separator = options.separator or find_separator(data, source)
    text = DelimitedText(data, separator, source)
    return lay_out(
        source, text.rows(), text.grid, options, names=names, separator=separator, notes=notes
    )


def is_json(path: Path) -> bool:
    return bool({".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})


def arrow_columns(table: Any) -> dict[str, Any]:
    """The columns of an Arrow table, without pandas' own row numbers."""
    named = zip(table.column_names, table.columns, strict=True)
    return {name: column for name, column in named if not name.startswith("__index_level_")}


def _as_utf8(data: bytes, source: str, told: str | None) -> tuple[bytes, list[str]]:
    text, encoding = decoded(data, source, told)
    notes = [f"{source} is not UTF-8 and was read as {encoding}; see `encoding`."]
    return text.encode(errors="replace"), [] if told or encoding in UNICODE else notes


def _read_parquet(data: bytes, source: str, options: TableOptions) -> Table:
    from pyarrow import parquet

    try:
        about = parquet.read_metadata(pa.BufferReader(data))
        limits.check_cells(source, about.num_rows, about.num_columns)
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        limits.check_unpacked(source, sum(group.total_byte_size for group in groups), len(data))
        values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
        limits.check_bytes(f"The values of {source}", 8 * values)
        # A long text that many rows repeat is stored once, so it is measured in that form.
        names = about.schema.to_arrow_schema().names
        file = parquet.ParquetFile(pa.BufferReader(data), read_dictionary=names)
        table = file.read(use_threads=False)
        limits.check_bytes(f"The text of {source}", sum(map(_repeated_bytes, table.columns)))
        return Table.of_values(source, arrow_columns(table), options)
    except (InvalidInput, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InvalidInput(
            f"{source} is a damaged Parquet file ({error}). Copy it again."
        ) from None


def _repeated_bytes(column: Any) -> int:
    if not pa.types.is_dictionary(column.type):
        return 0
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)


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
    if not any(records):
        raise InvalidInput(f"{source} is empty. Export it again.")
    return Table.of_records(source, records, options)
