"""What every result can do: be a table in Markdown or CSV, be JSON, and draw its plots."""

import math
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.data.wording import counted
from fedcore.events import WarningRaised
from fedcore.formats import csv_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
OVERALL, OTHER, MISSING = "Overall", "(other)", "(missing)"
HIDDEN = "\u2020"
"""Stands for what is suppressed."""

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


class StudyResult(Struct, frozen=True, kw_only=True, eq=False):
    """The base class of a study's results, which gives them a table, CSV, JSON and plots.

    A subclass defines `records`, and may override `title`, `cells`, `footnotes` and `plots`.
    """

    rows: int = 0
    """The number of rows that the result rests on."""
    rows_left_out: int = 0
    """The number of rows that were left out for their missing values."""
    sites: tuple[ClientId, ...] = ()
    warnings: tuple[WarningRaised, ...] = ()

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each row of the CSV file, with `None` for a suppressed figure. Nothing
        is rounded."""
        raise NotImplementedError

    def title(self) -> str:
        """The table's title."""
        return type(self).__name__

    def cells(self) -> list[list[str]]:
        """The table as rows of text for people to read, with its header first."""
        records = self.records()
        shown = [[figure(value) for value in record.values()] for record in records]
        return [list(records[0]), *shown] if records else []

    def footnotes(self) -> list[str]:
        """The sentences under the table that are particular to this kind of result."""
        return []

    def plots(self) -> dict[str, "Figure"]:
        """Matplotlib figures by name. They need the extra "plots"."""
        return {}

    def notes(self) -> list[str]:
        """All sentences under the table: the number of rows, the footnotes and the warnings."""
        basis = f"{counted(self.rows, 'row')} at {counted(len(self.sites), 'site')}"
        if self.rows_left_out:
            basis += f"; {self.rows_left_out:,} more left out for missing values"
        return [f"{basis}.", *self.footnotes(), *(each.message for each in self.warnings)]

    def table(self) -> str:
        """The table in Markdown, with its title and notes. Printing the result shows this."""
        rows = [[_literal(cell) for cell in row] for row in self.cells()]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows[1:1] = [["-" * (w - 1) + ("-" if n == 0 else ":") for n, w in enumerate(widths)]]
        lines = ["| " + " | ".join(_aligned(row, widths)) + " |" for row in rows]
        parts = [f"**{_literal(self.title())}**", "\n".join(lines), *map(_literal, self.notes())]
        return "\n\n".join(parts) + "\n"

    def to_csv(self) -> str:
        """The records as CSV.

        Text that a spreadsheet would run as a formula gets an apostrophe before it.
        """
        return csv_text(self.records())

    def to_json(self) -> str:
        """The result as JSON, in which NaN and the infinities are null."""
        head = {"format": FORMAT, "title": self.title(), **self.fields()}
        head["warnings"] = [{"code": w.code, "message": w.message} for w in self.warnings]
        whole = msgspec.json.encode(head | {"records": self.records()}, enc_hook=_plain)
        return msgspec.json.format(whole).decode() + "\n"

    def fields(self) -> dict[str, Any]:
        """What the JSON holds besides the records."""
        return structs.asdict(self)

    def write(self, folder: str | PathLike[str], *, plots: bool = True) -> list[Path]:
        """Write `result.md`, `result.csv`, `result.json` and a PNG file for each plot."""
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        # Without the mark that utf-8-sig writes, a spreadsheet misreads accents.
        files = {
            folder / "result.md": self.table().encode(),
            folder / "result.csv": self.to_csv().encode("utf-8-sig"),
            folder / "result.json": self.to_json().encode(),
        }
        for path, content in files.items():
            path.write_bytes(content)
        drawn = (
            {folder / f"{name}.png": each for name, each in self.plots().items()} if plots else {}
        )
        for path, each in drawn.items():
            each.savefig(path)
        return [*files, *drawn]

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table()


def figure(value: Any, digits: int = 4, *, padded: bool = True) -> str:
    """With so many significant digits. Unless `padded`, closing zeros are left off."""
    if value is None:
        return HIDDEN
    if isinstance(value, float):
        if math.isnan(value):
            return "-"
        if 10**digits - 0.5 <= abs(value) < 1e15:
            return f"{value:,.0f}"
        return f"{value:{'#' * (padded and value != 0)}.{digits}g}".rstrip(".")
    return f"{value:,}" if type(value) is int else str(value)


def interval(low: float, high: float) -> str:
    return f"{figure(low, 3)} to {figure(high, 3)}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _aligned(row: Sequence[str], widths: Sequence[int]) -> list[str]:
    """The first cell to the left, and the others to the right."""
    pairs = enumerate(zip(row, widths, strict=True))
    return [cell.rjust(width) if place else cell.ljust(width) for place, (cell, width) in pairs]


def _literal(text: str) -> str:
    """A column's or a category's name is no markup, and cannot steer a terminal."""
    text = "".join(c if c.isprintable() or c == "\u2003" else repr(c)[1:-1] for c in text)
    return _MARKUP.sub(lambda found: "\\" + found[0], text).replace("\\<0.001", "<0.001")


def _plain(value: Any) -> Any:
    return value.tolist()
