"""Setting a module's hyperparameters from the federation's `config`, for one call."""

import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from types import CodeType
from typing import Any


def names_of(model: Any) -> list[str]:
    """Those in `hparams`, and the attributes that are numbers or text."""
    plain = [k for k, v in vars(model).items() if isinstance(v, int | float | str | tuple)]
    return [name for name in (*model.hparams, *plain) if not name.startswith("_")]


def is_read(model: Any, name: str) -> bool:
    """Whether a method other than `__init__` mentions it. If none does, a change has no effect."""
    codes = [
        inspect.unwrap(method).__code__
        for kind in type(model).__mro__
        for key, member in vars(kind).items()
        if key != "__init__" and inspect.isfunction(method := getattr(member, "fget", member))
    ]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return any(name in code.co_names or name in code.co_consts for code in codes)


@contextmanager
def overridden(model: Any, values: Mapping[str, Any]) -> Iterator[None]:
    places: list[MutableMapping[str, Any]] = [model.hparams, vars(model)]
    before = [(place, key, place[key]) for place in places for key in values if key in place]
    for place, key, _ in before:
        place[key] = values[key]
    try:
        yield
    finally:
        for place, key, value in before:
            place[key] = value
