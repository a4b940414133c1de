"""What a user can say about a table where the file itself leaves it open."""

import codecs
from typing import Literal

import msgspec

from fedcore.errors import InvalidInput
from fedcore.settings.checks import make_plain


class TableOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to read a table, where the file leaves that open.

    An option applies to every file, and one that is None is worked out for each file on its own. An
    experiment file has them under `[data.table]`.

    Blank rows are passed over. Titles, `#` comments, group names above the header, a row of units,
    a repeated header, and totals or remarks at the end are skipped with a note. A stray quote is
    text, and swallows no rows. A row with too many or too few cells is refused.

    Files are matched by column name, whatever its case and its spaces, `_`, `-` or `.`, or by
    position if they have no header. A column is used if more than half of the files have it, and
    counts as missing in the others. A site may lack any class or category.
    """

    separator: str | None = None
    """One character, where a space stands for any run of blanks.

    Comma, semicolon, tab, bar, blanks and Excel's `sep=` line are recognized, as is a separator at
    the end of each row.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark.

    Numbers may be written as `1,234.5`, `1.234,5`, `1 234,5`, `1e3`, `(12)`, `12-`, `$12` or `12%`,
    which is 0.12. The other values of its column decide what `1,234` means, and then the file's
    first 300 rows. Failing that, the mark is a point in a comma-separated file, and in any other
    that has neither semicolons as separators nor commas in numbers. What is still open is refused.
    """
    encoding: str | None = None
    """Any name that Python knows, such as `"cp1251"`.

    UTF-8, UTF-16 and UTF-32 are recognized. A legacy encoding is guessed by chardet, with a note. A
    few accents are too little to go by, so check that note.
    """
    header: bool | int | None = None
    """Whether the columns have names, or the number of the line that holds them."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or by number from 1.

    The default is the largest that has the label's name. Several that look alike are refused.
    """
    missing: tuple[str | float, ...] = ()
    """Further values that mean "missing", such as `[-9, "refused"]`.

    An empty cell, `?`, `NA`, `N/A`, `NaN`, `null`, `\\N` and spreadsheet errors always do. Among
    numbers, so do `-`, `.`, `none`, `missing`, `unknown` and infinity.
    """
    dates: Literal["day-first", "month-first"] | None = None
    """How to read `01/02/2024`, which is refused unless another date of its column decides.

    Dates may be written as `2024-01-31`, `31.01.2024`, `31/01/2024`, `1/31/24`, `31 Jan 2024` or
    `January 31, 2024`, each with a time or without.
    """

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InvalidInput(f"separator is {self.separator!r}; give one character, such as ';'.")
        if self.decimal not in (None, ".", ","):
            raise InvalidInput(f"decimal is {self.decimal!r}, but must be '.' or ','.")
        if self.dates not in (None, "day-first", "month-first"):
            raise InvalidInput(f"dates is {self.dates!r}; choose 'day-first' or 'month-first'.")
        if isinstance(self.missing, str):
            raise InvalidInput(f"missing must be a list, such as [{self.missing!r}].")
        if not isinstance(self.missing, list | tuple):
            msgspec.structs.force_setattr(self, "missing", tuple(self.missing))
        make_plain(self)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInput(
                f"There is no encoding {self.encoding!r}. Give one such as 'utf-8' or 'cp1252'."
            ) from None
