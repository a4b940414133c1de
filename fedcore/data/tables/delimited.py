"""CSV and its relatives: from text to rows of cells, with `csv` doing the splitting."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeAlias

from fedcore.data.tables import numerals
from fedcore.errors import InvalidInput

Row: TypeAlias = tuple[int, list[str]]
"""A line number and the cells that start on that line."""

# The rarer a sign is inside values, the sooner it wins a tie: "1,5;2,5" has two cells.
_SEPARATORS = "\t;|,"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[;,\t]*[\r\n]', re.IGNORECASE)
_SAMPLE_LINES = 300


def find_separator(data: bytes, source: str) -> str:
    """The separator that gives the most lines one and the same number of cells."""
    if hint := _EXCEL_HINT.match(data):
        return hint[1].decode("latin-1")
    lines = list(islice((line for line in _lines(data) if line.strip()), _SAMPLE_LINES))
    lines = [line for line in lines if not line.startswith("#")] or lines
    sample = "".join(lines).encode()
    split = {
        sign: [cells for _, cells in split_rows(sample, sign, source, whole=False)]
        for sign in _SEPARATORS + " "
    }
    best = max(_SEPARATORS, key=lambda sign: _merit(split[sign]))
    signs, blanks = _agreement(split[best]), _agreement(split[" "])
    # Spaces are common inside text, so they need more proof than the others.
    if blanks > max(signs, 0.8) and (signs < 0.3 or all(map(numerals.readings, split[" "][-1]))):
        return " "
    return best


def split_rows(data: bytes, separator: str, source: str, *, whole: bool = True) -> Iterator[Row]:
    """The rows of `data`, which may stop inside a quoted cell if it is not the `whole` file."""
    lines: Iterable[str] = _lines(data)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    try:
        if b'"' not in data or _quotes_pair_up(data, separator, whole):
            yield from _records(lines, separator)
            return
        # Stray quotes are text, and must not swallow the lines after them.
        for number, line in enumerate(lines, start=1):
            literal = separator == "\t" or line.count('"') % 2
            cells = line.split(separator) if literal else next(_records([line], separator))[1]
            yield number, cells
    except csv.Error as error:
        raise InvalidInput(
            f"{source} cannot be split into cells: {error}. Shorten that cell, or save as Parquet."
        ) from None


def _lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="replace", newline=None)


def _records(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


def _quotes_pair_up(data: bytes, separator: str, whole: bool) -> bool:
    edges: set[str] = set()
    multiline = []
    try:
        for _, cells in _records(_lines(data), separator, strict=True):
            edges.update(cells[:1], cells[-1:])
            if len(cells) > 1 and "\n" in "".join(cells):
                multiline.append(cells)
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    return not any(_encloses_rows(cells, separator, edges) for cells in multiline)


def _encloses_rows(cells: list[str], separator: str, edges: set[str]) -> bool:
    """Whether two stray quotes made one record of lines that each look like a whole row."""
    edge = 0 if "\n" in cells[-1] else -1
    rows = [line.split(separator) for line in separator.join(cells).split("\n")]
    return all(
        len(row) == len(cells) and (row[edge] in edges or numerals.readings(row[edge]))
        for row in rows
    )


def _merit(rows: list[list[str]]) -> tuple[float, int, float]:
    """Agreement below any titles comes first, then how many cells come out as numbers."""
    last = [cell.strip() for cells in rows[-3:] for cell in cells]
    numbers = sum(bool(numerals.readings(cell)) for cell in last)
    return _agreement(rows[min(10, len(rows) // 2) :]), numbers, _agreement(rows)


def _agreement(rows: list[list[str]]) -> float:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0
