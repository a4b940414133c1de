"""Single cells: which spellings mean the same, and which mean nothing."""

import math
import re
import unicodedata
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

import numpy as np

from fedcore.data.tables import dates, numerals

Match: TypeAlias = Literal["value", "code", "text"]
"""When two cells are one category: by `value_key`, by `code_key`, or if their texts are equal."""

DIGITS = re.compile(r"[0-9]+(?:[.,][0-9]*)?")
MISSING = frozenset(
    {"", "?", "na", "n/a", "n.a", "nan", "nat", "null", "<na>", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Among text these are categories like any other: "none" for a symptom, "-" for a test result.
NO_NUMBER = MISSING | {"-", "--", "\u2013", "\u2014", ".", "none", "nil", "missing", "unknown"}

_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\u200b\ufeff]")
_NAME_JOINS = re.compile(r"(?<=\w)[ _.-]+(?=\w)")
_PLAIN_WORD = re.compile(r"(?!inf)[a-z][a-z0-9_-]*", re.ASCII | re.IGNORECASE)
LONGEST_VALUE = 64


def tidy(text: str) -> str:
    """`text` with plain letters and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", _UNSEEN.sub("", text)).split())


def fold(text: str) -> str:
    """What is left when case, spacing and a closing full stop are set aside."""
    folded = tidy(text).casefold()
    return folded.rstrip(".") or folded[:1]


def name_key(name: str) -> str:
    """The same for "Blood Pressure", "blood_pressure" and "bloodPressure"."""
    return _NAME_JOINS.sub("", fold(name))


def value_key(text: str) -> str:
    """The same for "Yes" and "yes.", and for "1" and "1.0"."""
    if text.isascii() and text.isdigit():  # a long identifier would not survive as a float
        return text.lstrip("0") or "0"
    if _PLAIN_WORD.fullmatch(text):
        return text.lower()
    found = numerals.readings(text) if len(text) <= LONGEST_VALUE else {}
    return numerals.spell(next(iter(found.values()))) if found else fold(text)


def code_key(text: str) -> str:
    """The same for "V45.1" and "v45.1", but not for "250.1" and "250.10"."""
    return text.replace(",", ".").rstrip(".") if DIGITS.fullmatch(text) else fold(text)


def key_of(text: str, match: Match) -> str:
    return value_key(text) if match == "value" else code_key(text) if match == "code" else text


def readings(text: str) -> dict[str, float]:
    """The values of a number or a date, by the convention that gives each; empty for text."""
    if len(text) > LONGEST_VALUE:
        return {}
    return numerals.readings(text) or dates.readings(text)


def as_text(value: object) -> str:
    """A typed value, from a workbook or from Python, as a cell of a text file would hold it."""
    match value:
        case str():
            return value.strip()
        case None:
            return ""
        case bool() | np.bool_():
            return str(value).lower()
        case float() | np.floating() | Decimal():
            return "" if math.isnan(value) else numerals.spell(float(value))
        case bytes():
            return value.decode(errors="replace").strip()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return numerals.spell(value / timedelta(days=1))
    return str(value)
