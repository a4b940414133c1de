"""Checks on settings, with one wording for all their errors."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from msgspec import Struct, structs

from fedcore.errors import InvalidInput


def whole_number(name: str, value: Any, *, at_least: int, below: int | None = None) -> int:
    """Return the setting `name` as an int, or raise `InvalidInput` if it is no whole number within
    the bounds.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise InvalidInput(f"{name} must be a whole number of at least {at_least}, not {value!r}.")
    if below is not None and int(value) >= below:
        raise InvalidInput(f"{name} must be below {below}, not {value!r}.")
    return int(value)


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    """Return the setting `name` as a float, or raise `InvalidInput` if it is no finite number
    within the bounds.
    """
    real = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if (
        math.isfinite(real)
        and (above is None or real > above)
        and (at_least is None or real >= at_least)
        and (below is None or real < below)
        and (at_most is None or real <= at_most)
    ):
        return real
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and".join(f" {word} {bound}" for word, bound in bounds.items() if bound is not None)
    raise InvalidInput(f"{name} must be a finite number{wanted}, not {value!r}.")


def plain(value: Any) -> Any:
    """Return a setting with NumPy's scalars as Python's, also within lists, tuples and dicts, and
    with a pandas `Series` as a dict by its index.
    """
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict or (hasattr(value, "to_dict") and getattr(value, "ndim", 0) == 1):
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def make_plain(settings: Struct) -> None:
    """Replace each field of a struct, even a frozen one, so that it holds Python's numbers in
    place of NumPy's, and a dict in place of a pandas `Series`.
    """
    for name in settings.__struct_fields__:
        structs.force_setattr(settings, name, plain(getattr(settings, name)))


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" with the known word nearest to `word`, or "" if none is near."""

    def bare(text: object) -> str:
        return str(text).casefold().replace("-", "").replace("_", "")

    by_form = {bare(name): name for name in known}
    nearest = difflib.get_close_matches(bare(word), by_form, n=1)
    return f" Did you mean {by_form[nearest[0]]!r}?" if nearest else ""
