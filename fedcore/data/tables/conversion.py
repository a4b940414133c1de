"""Whole columns from text to numbers, and from typed values to cells.

Arrow converts the common spellings. `cells.readings` defines them all, and takes the rest.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute as pc

from fedcore.data.tables import cells as spelling
from fedcore.data.tables import dates, numerals
from fedcore.data.tables.grid import Texts

Cells: TypeAlias = NDArray[np.float64] | Texts
"""Floats where the source had typed numbers."""

WAYS = (*numerals.GRAMMARS, *dates.ORDERS)

_EXACT = 2**53
_USUAL_GAPS = ["", "?", "NA", "N/A", "null", "NULL", "\\N"]
_PROBE = 100
# The years are those in which a float holds the microseconds since the epoch exactly.
_DAY = r"^(?:1[7-9]|20)\d\d-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?"
_ZONES = {None: f"(?:{_CLOCK})?$", "UTC": rf"{_CLOCK}(?:Z|[+-]\d\d:\d\d)$"}


def plain_numbers(texts: Texts, mark: str | None) -> NDArray[np.float64] | None:
    """The column's values, if it holds nothing but gaps and bare numbers with that decimal mark."""
    # A cast is slow where it fails, since it words an error for every cell.
    if len(texts) > _PROBE and plain_numbers(texts[:_PROBE], mark) is None:
        return None
    if mark != "." and pc.any(pc.match_substring(texts, ".")).as_py():
        return None  # 1.234 may be a thousand and more.
    if mark == ",":
        texts = pc.replace_substring(texts, ",", ".")
    gaps = pc.is_in(texts, pa.array(_USUAL_GAPS, pa.large_string()))
    try:
        return _floats(pc.if_else(gaps, None, texts) if pc.any(gaps).as_py() else texts)
    except pa.ArrowInvalid:
        return None


def readings(texts: Texts) -> NDArray[np.float64]:
    """A row for each of `WAYS`, with each text's value when it is read that way, or else NaN."""
    found = np.full((len(WAYS), len(texts)), np.nan)
    bare = pc.replace_substring_regex(texts, numerals.CURRENCY.pattern, "", max_replacements=1)
    for way, (mark, grammar) in enumerate(numerals.GRAMMARS.items()):
        fits = pc.match_substring_regex(bare, f"^{grammar}$")
        digits = bare.filter(fits)
        for old, new in ((" ", ""), ("," if mark == "." else ".", ""), (",", ".")):
            digits = pc.replace_substring(digits, old, new)
        found[way, np.asarray(fits)] = _floats(digits)
    for zone, ending in _ZONES.items():
        fits = pc.match_substring_regex(texts, _DAY + ending)
        with suppress(pa.ArrowInvalid):  # One of them is on no calendar.
            moments = np.asarray(texts.filter(fits).cast(pa.timestamp("us", zone)))
            days = (moments - np.datetime64(dates.EPOCH)) / np.timedelta64(1, "D")
            found[len(numerals.GRAMMARS) :, np.asarray(fits)] = days
    found[:, np.asarray(pc.utf8_length(texts)) > spelling.LONGEST_VALUE] = np.nan
    others = np.flatnonzero(np.isnan(found).all(axis=0))
    for index, text in zip(others, texts.take(others).to_pylist(), strict=True):
        for name, value in spelling.readings(text).items():
            found[WAYS.index(name), index] = value
    return found


def as_texts(values: Sequence[str | None]) -> Texts:
    return pa.array(values, pa.large_string())


def as_cells(values: Any) -> Cells:
    """From a column of Arrow or NumPy, or from Python's values."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _from_arrow(values)
    if isinstance(values, np.ndarray):
        kind = values.dtype.kind
        if kind == "f" or (kind in "iu" and np.abs(values).max(initial=0) < _EXACT):
            return np.asarray(values, np.float64)
    elif (kinds := set(map(type, values)) - {type(None)}) <= {str}:
        return _from_arrow(as_texts(values))
    elif kinds <= {int, float} and all(-_EXACT < each < _EXACT for each in values if each):
        return np.array(values, np.float64)
    return as_texts([spelling.as_text(value) for value in values])


def _from_arrow(column: Any) -> Cells:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        numbers = np.asarray(column, np.float64)
        if pa.types.is_floating(kind) or not (np.abs(numbers) >= _EXACT).any():
            return numbers
    elif pa.types.is_nested(kind) or pa.types.is_null(kind) or kind.num_buffers == 0:
        return as_cells(column.to_pylist())
    elif not (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        distinct = column.unique()
        texts = as_texts([spelling.as_text(value) for value in distinct.to_pylist()])
        return texts.take(pc.index_in(column, distinct))
    return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))


def _floats(texts: Texts) -> NDArray[np.float64]:
    return np.asarray(texts.cast(pa.float64()), np.float64)
