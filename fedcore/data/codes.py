"""Codes that look like numbers. As diagnoses 250.1 and 250.10 differ, and as doses they do not.

Among categories and classes, numbers are compared by value unless one of these shows them to be
codes:

- One file has a number in two spellings: 250.1 and 250.10, or 007 and 7.
- One file has a closing zero that is no fixed format: 250.10 beside 401.9.
- Such a zero, or a leading one, stands beside a code with a letter, such as V45.1.
- The column has fractions, and a name such as `code`, `dx`, `diagnosis` or `icd9`.

A column of numbers alone stays numeric unless it is listed in `categorical`, or has such a name and
repeats two spellings of a number.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

from fedcore.data.tables import numerals
from fedcore.data.tables.cells import DIGITS, Match, code_key, readings
from fedcore.data.tables.column import Column
from fedcore.data.wording import listed, name_words

_NAME = re.compile(r"\b(icd\w*|dx|diag\w*|codes?)\b")
_LETTERED = re.compile(r"[A-Za-z]{1,3}-?\d[\w.-]*|\d+[A-Za-z]\w*")


def named_as_codes(name: str) -> bool:
    return _NAME.search(name_words(name)) is not None


def match_of(sites: Sequence[Column]) -> Match:
    """How to compare the cells of a column of categories."""
    if all(site.origin.match == "text" for site in sites):
        return "text"
    return match_among([site.texts.levels for site in sites], sites[0].name)


def match_among(files: Sequence[Collection[str]], name: str = "") -> Match:
    """Numbers are compared by value, unless their zeros cannot be a matter of format.

    A program writes all numbers of one file's column alike, and leaves a column of text alone.
    """
    texts = {text for file in files for text in file}
    padded = {text for text in _digits(texts) if _is_padded(text)}
    if not padded:
        return "value"
    fractions = [text for text in _digits(texts) if _decimals(text).strip("0")]
    if not fractions:  # A whole number gains its ".0" from any column with a gap.
        padded = {text for text in padded if has_leading_zero(text)}
    lettered = any(_LETTERED.fullmatch(text) and not readings(text) for text in texts)
    mixed = any(
        len({len(_decimals(text)) for text in _digits(file)}) > 1
        and any(text.endswith("0") for text in padded.intersection(fractions, file))
        for file in files
    )
    coded = (padded and lettered) or (fractions and named_as_codes(name)) or mixed
    return "code" if coded or any(map(twins, files)) else "value"


def twins(texts: Iterable[str]) -> list[list[str]]:
    """The spellings of each number that has several. Among whole numbers, 1 and 1.0 are one."""
    numbers = _digits(texts)
    whole = not any(_decimals(text).strip("0") for text in numbers)
    spellings = defaultdict(set)
    for text in numbers:
        spellings[Decimal(text.replace(",", "."))].add(code_key(text))
    for found in spellings.values() if whole else ():
        found -= {text.partition(".")[0] for text in found if "." in text}
    return [sorted(found) for found in spellings.values() if len(found) > 1]


def repeated_twins(sites: Sequence[Column]) -> list[list[str]]:
    """Those `twins` within one file that are each too common to be a slip."""
    counts = (site.sample.texts.counts() for site in sites if not site.typed)
    return [pair for own in counts for pair in twins(text for text in own if own[text] > 1)]


def describe(sites: Sequence[Column], match: Match) -> list[str]:
    """A note on what became of the `twins` in a column of categories."""
    found = twins(text for site in sites for text in site.texts.levels)
    outcome = "taken as one value each" if match == "value" else "kept apart as different codes"
    return [f"In {sites[0].name!r}, {outcome}: {listed(map('/'.join, found))}."] * bool(found)


def has_leading_zero(text: str) -> bool:
    return text[:1] == "0" and text[1:2].isdigit()


def _digits(texts: Iterable[str]) -> list[str]:
    return [text for text in texts if DIGITS.fullmatch(text)]


def _decimals(text: str) -> str:
    return text.replace(",", ".").partition(".")[2]


def _is_padded(text: str) -> bool:
    """Whether it has a zero that a number does not need, and that `numerals.spell` did not add."""
    trailing = _decimals(text).endswith("0") and text != numerals.spell(
        float(text.replace(",", "."))
    )
    return trailing or has_leading_zero(text)
