"""Calling a constructor with a table from an experiment file, checked against its signature."""

import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time
from types import UnionType
from typing import Any, TypeVar, Union

import msgspec

from fedcore.errors import InvalidInput
from fedcore.settings.checks import did_you_mean
from fedcore.settings.signatures import signature_of

T = TypeVar("T")

_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def suggestion(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to this one, or else all of them."""
    if not (names := list({name.lower(): name for name in valid}.values())):
        return "It takes no settings."
    return did_you_mean(word, names).lstrip() or f"Use one of: {', '.join(names)}."


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place of a mistake before its message."""
    try:
        yield
    except InvalidInput as error:
        if place:
            error.args = (f"{place}: {error}",)
            if isinstance(error, ImportError):  # It prints `msg` rather than its arguments.
                error.msg = error.args[0]
        raise


def call(
    function: Callable[..., T],
    table: Mapping[str, Any],
    offered: Mapping[str, Any] = {},
    *,
    beside: Iterable[str] = (),
    spelled: Mapping[str, str] = {},
) -> T:
    """Call `function` with the table's settings, and with those `offered` that it asks for.

    `beside` are keys that the caller has taken out of the table, which a typo may have meant.
    `spelled` gives the keys of parameters that cannot go by their own names.
    """
    try:
        signature = signature_of(function)
    except ValueError:  # Not written in Python, so it must speak for itself.
        return function(**table)
    everything = signature.parameters.values()
    by_key = {spelled.get(p.name, p.name): p for p in everything if p.kind is not p.VAR_KEYWORD}
    others = {key: value for key, value in table.items() if key not in by_key}
    if others and len(by_key) == len(everything):
        key = next(iter(others))
        raise InvalidInput(f"There is no key {key!r}. {suggestion(key, [*by_key, *beside])}")
    hints, bound = _hints(function), signature.bind_partial()
    for key, parameter in by_key.items():
        name, many = parameter.name, parameter.kind is parameter.VAR_POSITIONAL
        hint = hints.get(name, Any)
        if key in table and many:
            bound.arguments[name] = [_converted(key, item, hint) for item in as_list(table[key])]
        elif key in table:
            bound.arguments[name] = _converted(key, table[key], hint)
        elif key in offered:
            bound.arguments[name] = offered[key]
        elif parameter.default is parameter.empty and not many:
            raise InvalidInput(f"The key {key!r} is missing. It has no default, so add it.")
    return function(*bound.args, **bound.kwargs, **others)


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    annotated = function
    if isinstance(function, type) and not issubclass(function, msgspec.Struct):
        annotated = function.__init__
    try:
        return typing.get_type_hints(annotated)
    except (NameError, TypeError):  # Annotations that only a type checker can resolve.
        return {}


def _converted(key: str, value: Any, hint: Any) -> Any:
    options = typing.get_args(hint) if typing.get_origin(hint) in (Union, UnionType) else [hint]
    for option in options if isinstance(value, dict) else ():
        if isinstance(option, type) and issubclass(option, msgspec.Struct):
            with located(key):
                return call(option, value)
    if not _is_plain(value):
        return value
    try:
        return msgspec.convert(value, hint)
    except TypeError:  # A type that no file can spell; the constructor has the last word.
        return value
    except msgspec.ValidationError as error:
        problem = str(error)
    # People quote numbers, write 1e3 for a count, and leave the brackets off a list of one.
    for loose in (value, [value]):
        try:
            return msgspec.convert(loose, hint, strict=False)
        except msgspec.ValidationError:
            continue
    literals = [o for o in options if typing.get_origin(o) is typing.Literal]
    if choices := [str(choice) for literal in literals for choice in typing.get_args(literal)]:
        raise InvalidInput(f"{key} cannot be {value!r}. {suggestion(str(value), choices)}")
    expected = problem.split("`")[1].split(" | ") if problem.startswith("Expected `") else []
    wanted = [_KINDS[kind] for kind in expected if kind in _KINDS]
    if length := re.match(r"Expected `array` of length (\d+)", problem):
        wanted = [f"a list of {length[1]}"]
    if wanted and " - at " not in problem:
        raise InvalidInput(f"{key} must be {' or '.join(wanted)}, not {value!r}.")
    raise InvalidInput(f"{key} cannot be {value!r}. {problem.replace('$', key)}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | date | time | None)
