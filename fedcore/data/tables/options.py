"""What a user can say about a table where the file itself leaves it open."""

import codecs
from typing import Literal

import msgspec

from fedcore.errors import InvalidInput


class TableOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Whatever is left at None is worked out for each file on its own."""

    separator: str | None = None
    """One character; a space stands for any run of blanks."""
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | int | None = None
    """Whether the columns have names, or the number of the line that holds them."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or by number from 1."""
    missing: tuple[str | float, ...] = ()
    """Values that mean "missing" besides the usual ones, such as -9."""
    dates: Literal["day-first", "month-first"] | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InvalidInput(f"separator is {self.separator!r}; give one character, such as ';'.")
        if self.decimal not in (None, ".", ","):
            raise InvalidInput(f"decimal is {self.decimal!r}, but must be '.' or ','.")
        if self.dates not in (None, "day-first", "month-first"):
            raise InvalidInput(f"dates is {self.dates!r}; choose 'day-first' or 'month-first'.")
        if isinstance(self.missing, str):
            raise InvalidInput(f"missing must be a list, such as [{self.missing!r}].")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInput(
                f"There is no encoding {self.encoding!r}. Give one such as 'utf-8' or 'cp1252'."
            ) from None
