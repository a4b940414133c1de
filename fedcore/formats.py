"""Identifiers and versions, which keep stored and sent things readable across releases."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import defstruct, json

from fedcore.errors import NewerFormat

__all__ = ["decode_versioned", "identifier", "identifier_of"]

C = TypeVar("C", bound=type)
T = TypeVar("T")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def identifier(name: str) -> Callable[[C], C]:
    """A class decorator that fixes the name under which a stage, strategy or event is stored.

    A class without it is stored and sent under its own name. To rename such a class, keep the old
    name with `@identifier("OldName")`. A new field with a default blocks neither a resume nor a
    site that has the older class, as long as it keeps that default.
    """

    def mark(kind: Any) -> Any:
        kind._identifier = name
        return kind

    return mark


def identifier_of(kind: type) -> str:
    """Give the name under which a class is stored. A subclass does not inherit its base's."""
    name: str = kind.__dict__.get("_identifier", kind.__name__)
    return name


def decode_versioned(
    text: bytes | str, kind: type[T], what: object, newest: int, key: str = "format"
) -> T:
    """Decode a JSON object as `kind`, unless its `key` holds a version above `newest`.

    Raises:
        NewerFormat: A later release wrote it. The message calls it `what`.
    """
    head = json.decode(text, type=defstruct("Head", [(key, int)]))
    if (version := getattr(head, key)) > newest:
        raise NewerFormat(
            f"{what} has format {version}, and this release reads up to format {newest}. "
            "Upgrade fedcore to open it."
        )
    return json.decode(text, type=kind)


def csv_text(records: Sequence[Mapping[str, Any]]) -> str:
    """A header of the records' keys, and a line for each. None and NaN are empty.

    Text that a spreadsheet would run as a formula gets an apostrophe before it, and characters
    that steer a terminal are escaped.
    """
    rows = [[*records[0]], *([*record.values()] for record in records)] if records else []
    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(map(_cell, r) for r in rows)
    return out.getvalue()


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    formula = _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return "'" * bool(formula) + _CONTROL.sub(lambda found: repr(found[0])[1:-1], value)
