"""Recognizing columns that name a row or a person, which `load` leaves out.

An identifier teaches nothing, and as a category or a range it would travel to every site in the
preprocessing. A table of over 10,000 rows is judged by a fixed sample of that many. A column is an
identifier if it has:

- the name of a person or a row (`id`, `patient_id`, `MRN`, `rownames`, `surname`, `email`), and
  more than two values;
- a name such as `patient` or `user`, and more than four values, each with a digit;
- such a name, any other `..._id`, `index`, `name`, `address` or a gap in the header, and a value
  for nearly each row, over 100 values, or over 20 with under 10 rows each. With fewer, `ward_id` is
  a category;
- a name that ends in `number`, `no` or `key`, and over 20 whole numbers that are consecutive or
  have one length of 4 digits or more;
- whole numbers that count up from 0 or 1, or in equal steps from 100,000 on, or that differ in
  nearly every row and have one length of 7 digits or more;
- short text that differs in nearly every row, or over 20 codes such as `P0417`, UUIDs or e-mail
  addresses with under 20 rows each.

Fractions are never identifiers. Nor are numbers under a name for a time, such as `day`, or a
table's only input under a name that says nothing.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from fedcore.data.tables.column import Column
from fedcore.data.wording import name_words

_FEW, _MANY = 20, 100

# Each pattern is for a whole name, as `name_words` spells it.
_WHO = (
    "patient|pat|pt|subject|subj|participant|person|respondent|user|customer|client|member"
    "|student|employee|case|(medical )?record|chart|encounter|account|nhs|social security"
)
_NUMBER = "no|nr|nbr|num|number"
_PERSONAL = re.compile(
    rf"id|(.* )?(uuid|guid|mrn|ssn)|pid|ptid|u?subjid|row ?(names?|id|index|{_NUMBER})|unnamed \d+"
    rf"|(.* )?({_WHO}) ?(id|identifier|key|code|name|{_NUMBER})|id ({_WHO})"
    rf"|(.* )?(first|last|given|family|full|sur) ?name|e ?mail( address)?"
    rf"|(tele)?phone( ({_NUMBER}))?"
)
_KEY = re.compile(r"(.* )?id|id .*|index|idx|row|#")
_BARE = re.compile(rf"{_WHO}|name|address")
_COUNTER = re.compile(rf"\d+|(.* )?({_NUMBER}|key|serial)|.*id")
_TIME = re.compile(
    r"\b(t|ts|at|age|epoch|created|updated|(second|minute|hour|day|week|month|year|step)s?)\b"
    r"|time|date"
)
_SERIAL = re.compile(r"(\D*)\d{3,}")
_LONG_CODE = re.compile(r"\S*(\d{5}|\d{3}-\d\d\d?-\d|\w@\w|[0-9a-f]{8})\S*")


def named_as_key(name: str) -> bool:
    """Whether whole numbers under this name are no quantity, as under "store_id"."""
    return _KEY.fullmatch(name_words(name)) is not None


def named_as_identifier(sites: Sequence[Column], *, numeric: bool) -> bool:
    """Whether the name is that of an identifier, and the values bear it out."""
    name = "index" if sites[0].nameless else name_words(sites[0].name)
    if not (_PERSONAL.fullmatch(name) or _KEY.fullmatch(name) or _BARE.fullmatch(name)):
        return False
    if numeric and any((site.numbers % 1 > 0).any() for site in sites):
        return False
    samples = [site.sample for site in sites]
    values, rows = distinct_keys(samples), sum(int(site.keys.filled.sum()) for site in samples)
    if _PERSONAL.fullmatch(name):
        return len(values) > 2
    if re.fullmatch(_WHO, name) and all(re.search(r"\d", value) for value in values):
        return len(values) > 4
    many = len(values) > _MANY or len(values) > max(_FEW, rows / 10)
    return many or is_unique(samples)


def are_serial_numbers(sites: Sequence[Column]) -> bool:
    """Whether a column of numbers counts the rows, or gives each a long number of its own."""
    name = name_words(sites[0].name)
    samples = [site.sample.numbers[~np.isnan(site.sample.numbers)] for site in sites]
    values = np.concatenate(samples)
    if _TIME.search(name) or len(np.unique(values)) <= _FEW or (values % 1).any():
        return False
    counter = _COUNTER.fullmatch(name) is not None
    unique = sum(len(np.unique(own)) for own in samples) > 0.9 * len(values)
    if unique and _count_rows([site.numbers for site in sites], named=counter):
        return True
    # Measures and amounts differ in length, or are rounded.
    digits = len(f"{values.min():.0f}")
    if values.min() < 0 or digits != len(f"{values.max():.0f}") or (values % 10 == 0).mean() > 0.5:
        return False
    return digits >= 4 if counter and not name.isdecimal() else digits >= 7 and unique


def _count_rows(sites: Sequence[NDArray[np.float64]], *, named: bool) -> bool:
    """Whether a site, or all in turn, count in equal steps. If so `named`, in any order."""
    for own in (*sites, np.concatenate(sites)):
        own = own[~np.isnan(own)]
        steps = np.diff(np.sort(own) if named else own)
        regular = len(own) > _FEW and steps[0] > 0 and (steps == steps[0]).all()
        # Dates count up too, but stay below 100,000.
        if regular and (own[0] >= 100_000 or (steps[0] == 1 and (named or own[0] in (0, 1)))):
            return True
    return False


def are_repeated_codes(values: Collection[str], rows: int) -> bool:
    """Whether texts such as P0417 are too many, for their rows, to be categories."""
    if len(values) <= max(_FEW, rows / _FEW):
        return False
    prefixes = {serial[1] if (serial := _SERIAL.fullmatch(value)) else None for value in values}
    long = sum(_LONG_CODE.fullmatch(value) is not None for value in values)
    return (len(prefixes) == 1 and None not in prefixes) or long > 0.9 * len(values)


def is_unique(sites: Sequence[Column]) -> bool:
    """Whether nearly every row has a value of its own. Sites often number their rows alike."""
    return len(distinct_keys(sites)) > 4 and repeated_share(sites) < 0.1


def repeated_share(sites: Sequence[Column]) -> float:
    """The share of the filled rows that repeat an earlier row of their site."""
    rows = sum(int(site.keys.filled.sum()) for site in sites)
    return 1 - sum(len(distinct_keys([site])) for site in sites) / rows if rows else 0


def distinct_keys(sites: Sequence[Column]) -> set[str]:
    return {key for site in sites for key in site.keys.levels} - {""}
