"""Numbers as people write them: 1,234.5 or 1.234,5 or (12) or 5 % or $3."""

import re
from collections.abc import Iterable
from decimal import Decimal

_PLAIN_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width forms
_PLAIN_SIGNS |= dict.fromkeys([0x2212, 0x2013], ord("-"))
_PLAIN_SIGNS |= dict.fromkeys([0x00A0, 0x2009, 0x202F, 0x2019, ord("'")], ord(" "))
CURRENCY = re.compile(r" ?[$€£¥₹] ?")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_INFINITE = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


def _grammar(decimal: str, grouped: str) -> str:
    digits = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return rf"[+-]?(?:{digits})(?:[eE][+-]?\d{{1,4}})?"


GRAMMARS = {
    # Groups of two before the last are the Indian way: 12,34,567.
    ".": _grammar(".", r"[1-9]\d{0,2}(?:[, ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"),
    ",": _grammar(",", r"[1-9]\d{0,2}(?:[. ]\d{3})+"),
}
"""By decimal mark. Python and Arrow both read these patterns."""
_PATTERNS = {mark: re.compile(grammar) for mark, grammar in GRAMMARS.items()}
_PLAIN = {".": str.maketrans("", "", ", "), ",": str.maketrans(",", ".", ". ")}


def readings(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark that makes a number of it."""
    text = CURRENCY.sub("", text.translate(_PLAIN_SIGNS), count=1).strip(" \0")
    if _INFINITE.fullmatch(text):
        return dict.fromkeys(GRAMMARS, float(text))
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    percent = text.endswith("%")
    text = text.removesuffix("%").rstrip()
    found = {}
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(text):
            digits = text.translate(_PLAIN[mark])
            found[mark] = float(Decimal(digits).scaleb(-2) if percent else digits)
    return found


def proven_mark(found: Iterable[dict[str, float]]) -> str | None:
    """The decimal mark that some numbers need, unless others need the other one."""
    marks = {mark for reading in found if len(reading) == 1 for mark in reading}
    return marks.pop() if len(marks) == 1 else None


def spell(number: float) -> str:
    """The one spelling of a number, which reads the same under either decimal mark."""
    if number.is_integer() and abs(number) < 1e16:
        return str(int(number))
    text = repr(number)
    return text + "0" if text[-4:-3] == "." else text
