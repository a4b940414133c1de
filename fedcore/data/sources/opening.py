"""Telling the kinds of source apart."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from msgspec.structs import replace

from fedcore.data.sources.huggingface import open_dataset, read_dataset
from fedcore.data.sources.images import ImageForm
from fedcore.data.sources.objects import read_object
from fedcore.data.sources.part import Part
from fedcore.data.sources.paths import read_paths, short_names
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput

Source: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]] | Callable[[], Any]

_ANY_FORM = ImageForm()
_FUNCTION = re.compile(r"[\w.]{2,}:[\w.]+")


def read_source(
    source: Source,
    labels: Sequence[str] | None,
    options: TableOptions,
    notes: list[str],
    form: ImageForm = _ANY_FORM,
) -> list[Part]:
    """`labels` are the columns to predict, or None if they are not known here."""
    if callable(source):
        return read_object(getattr(source, "__name__", "The data"), source(), options)
    entries = [source] if isinstance(source, str | PathLike) else source
    if not isinstance(entries, Sequence) or not all(isinstance(e, str | PathLike) for e in entries):
        raise InvalidInput(
            f"A source is a path, a list of paths or a function, not this {type(source).__name__}. "
            "For data in memory, pass `lambda: data`."
        )
    if len(entries) == 1 and isinstance(name := entries[0], str) and not Path(name).exists():
        if name.startswith("hf:"):
            return read_dataset(name, open_dataset(name.removeprefix("hf:")), options)
        if _FUNCTION.fullmatch(name):
            return read_object(name, _function(name)(), options)
    return short_names(read_paths(entries, labels, options, form, notes))


def read_test_source(
    source: Source, labels: Sequence[str], options: TableOptions, notes: list[str], form: ImageForm
) -> list[Part]:
    """The source's test parts if it has any, and otherwise all of it."""
    parts = read_source(source, labels, options, notes, form)
    return [p for p in parts if p.is_test] or [replace(part, is_test=True) for part in parts]


def _function(name: str) -> Callable[[], Any]:
    try:
        function: Callable[[], Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f"{name} is neither a file nor a module:function ({error}).") from error
    if not callable(function):
        raise InvalidInput(f"{name} must be a function that returns the data.")
    return function
