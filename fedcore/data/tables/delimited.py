"""CSV and its relatives: from text to cells.

Arrow splits a whole file into columns. Python's `csv` splits the first rows, which show the layout.
It also splits all of a file that Arrow would read otherwise, such as one with stray quotes or a
space before a quoted cell, which is slower.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from fedcore.data import limits
from fedcore.data.tables import numerals
from fedcore.data.tables.grid import Grid, Row
from fedcore.errors import InvalidInput

# The rarer a sign is inside values, the sooner it wins a tie: "1,5;2,5" has two cells.
_SEPARATORS = "\t;|,"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[;,\t]*[\r\n]', re.IGNORECASE)
_SAMPLE_LINES, _SAMPLE_BYTES = 300, 4 << 20


class DelimitedText(msgspec.Struct, frozen=True, dict=True):
    data: bytes
    """UTF-8, with "\\n" for each line end."""
    separator: str
    source: str
    whole: bool = True
    """If not, it may stop inside a quoted cell."""

    def rows(self) -> Iterator[Row]:
        try:
            if self._quotes_pair_up:
                yield from _records(self._lines(), self.separator)
                return
            # Stray quotes are text, and must not swallow the lines after them.
            for number, line in enumerate(self._lines(), start=1):
                if self.separator == "\t" or line.count('"') % 2:
                    yield number, line.split(self.separator)
                else:
                    yield number, next(_records(iter([line]), self.separator))[1]
        except csv.Error as error:
            raise InvalidInput(
                f"{self.source} cannot be split into cells: {error}. Shorten that cell, or save "
                "as Parquet."
            ) from None

    def grid(self, width: int) -> Grid:
        limits.check_cells(self.source, self.data.count(b"\n") + 1, width, filled=len(self.data))
        if not (self.separator.isascii() and self._quotes_pair_up) or self._has_indented_quote():
            return Grid.of_rows(self.rows(), width)
        if self.separator != " ":
            return self._split_by_arrow(self.data, width)
        if b'"' in self.data:
            return Grid.of_rows(self.rows(), width)
        lines = (b" ".join(line.split()) for line in io.BytesIO(self.data))
        return self._split_by_arrow(b"\n".join(lines), width)

    def _split_by_arrow(self, data: bytes, width: int) -> Grid:
        ragged: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            ragged[row.number - 1] = row.text
            return "skip"

        names, quoted = [str(number) for number in range(width)], b'"' in data
        try:
            # Unlike `read_csv`, this reader leaves the host's signal handlers alone.
            table = arrow_csv.open_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=limits.MAX_LINE, column_names=names
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=quoted,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
                ),
            ).read_all()
        except pa.ArrowInvalid:  # A row reaches over more than two blocks.
            raise _too_long(self.source) from None
        aside = np.array(list(ragged), np.int64)
        heights = np.ones(table.num_rows + len(aside), np.int64)
        regular = np.delete(np.arange(len(heights)), aside)
        if quoted and len(heights) < data.count(b"\n") + (not data.endswith(b"\n")):
            heights[regular] += sum(pc.count_substring(c, "\n").to_numpy() for c in table.columns)
            heights[aside] += np.array([text.count("\n") for text in ragged.values()], np.int64)
        lines = np.cumsum(heights) - heights + 1
        texts = ("\n".join([*ragged.values(), ""])).encode()
        cells = (cells for _, cells in DelimitedText(texts, self.separator, self.source).rows())
        others = Grid.of_rows(zip(lines[aside].tolist(), cells, strict=True), width)
        columns = table.columns
        if quoted or b" " in data or b"\t" in data or not data.isascii():
            columns = list(map(pc.utf8_trim_whitespace, columns))
        return Grid(lines[regular], np.full(len(regular), width), columns) + others

    def _lines(self) -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="\n")
        for line in iter(partial(text.readline, limits.MAX_LINE + 1), ""):
            if len(line) > limits.MAX_LINE:
                raise _too_long(self.source)
            yield line.replace("\t", " ").strip() + "\n" if self.separator == " " else line

    def _has_indented_quote(self) -> bool:
        return (
            b'"' in self.data
            and b' "' in self.data
            and self._matches(rf'(?:^|[\n{self._sign}]) +"')
        )

    @cached_property
    def _quotes_pair_up(self) -> bool:
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{self._sign}]*)'
        if b'"' not in self.data or self._matches(rf"^(?:{cell}[\n{self._sign}])*{cell}$"):
            return True
        edges: set[str] = set()
        multiline = []
        try:
            for _, cells in _records(self._lines(), self.separator, strict=True):
                edges.update(cells[:1], cells[-1:])
                if len(cells) > 1 and "\n" in "".join(cells):
                    multiline.append(cells)
        except csv.Error as error:
            return not self.whole and "end of data" in str(error)
        return not any(_encloses_rows(cells, self.separator, edges) for cells in multiline)

    @property
    def _sign(self) -> str:
        return rf"\x{{{ord(self.separator):x}}}"

    def _matches(self, pattern: str) -> bool:
        text = pa.scalar(self.data, pa.large_binary()).cast(pa.large_string())
        return bool(pc.match_substring_regex(text, pattern).as_py())


def find_separator(data: bytes, source: str) -> str:
    """The separator that gives the most lines one and the same number of cells."""
    if hint := _EXCEL_HINT.match(data):
        return hint[1].decode("latin-1")
    lines = list(islice((line for line in io.BytesIO(data) if line.strip()), _SAMPLE_LINES))
    lines = [line for line in lines if not line.startswith(b"#")] or lines
    ends = accumulate(map(len, lines))
    sample = b"".join(lines[: max(3, sum(end <= _SAMPLE_BYTES for end in ends))])
    split: dict[str, list[list[str]]] = {sign: [] for sign in _SEPARATORS + " "}
    for sign in split:
        with suppress(InvalidInput):  # The wrong sign makes a wide table's row one overlong cell.
            split[sign] = [cells for _, cells in DelimitedText(sample, sign, source, False).rows()]
    widths = (len(cells) for sign in _SEPARATORS for cells in split[sign])
    limits.check_columns(source, max(widths, default=0))
    best = max(_SEPARATORS, key=lambda sign: _merit(split[sign]))
    signs, blanks = _agreement(split[best]), _agreement(split[" "])
    # Spaces are common inside text, so they need more proof than the others.
    if blanks > max(signs, 0.8) and (signs < 0.3 or all(map(numerals.readings, split[" "][-1]))):
        return " "
    return best


def _too_long(source: str) -> InvalidInput:
    return InvalidInput(
        f"{source} has a row of more than {limits.MAX_LINE >> 20} MiB, which is the limit. "
        "Check that it is a table, or save it as Parquet."
    )


def _records(lines: Iterator[str], separator: str, *, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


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
