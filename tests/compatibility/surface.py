"""The public names and their arguments, as plain values that can be stored and compared."""

import argparse
import inspect
import re
from importlib import import_module
from importlib.metadata import entry_points
from unittest import mock

COMMANDS = ("run", "bench", "show", "events", "export", "predict", "verify")


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        {"name": p.name, "kind": p.kind.name, "default": _default(p.default)}
        for p in found
        if p.name != "self"
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, bool | int | float | str | None) else "an object"


def members(kind):
    """What the class and its bases from this project define."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedcore")]
    return sorted({name for base in own for name in vars(base) if not re.match("_", name)})


def describe(value):
    if inspect.isclass(value):
        protocol = getattr(value, "_is_protocol", False)
        methods = {name: getattr(value, name) for name in members(value)}
        return {
            "parameters": None if protocol else parameters(value),
            "members": {n: parameters(m) if callable(m) else None for n, m in methods.items()},
        }
    return {"parameters": parameters(value) if inspect.isroutine(value) else None, "members": {}}


class _Parsed(Exception):
    pass


def flags():
    """Each command's options."""

    def stop(parser, *arguments, **options):
        raise _Parsed(sorted(re.findall(r"--[\w-]+", parser.format_usage())))

    mains = {name: import_module(f"fedcore.cli.{name}").main for name in COMMANDS}
    mains |= {point.name: point.load() for point in entry_points(group="fedcore.commands")}
    found = {}
    parsers = dict.fromkeys(("parse_args", "parse_intermixed_args"), stop)
    with mock.patch.multiple(argparse.ArgumentParser, **parsers):
        for name, main in mains.items():
            try:
                main([])
            except _Parsed as parsed:
                (found[name],) = parsed.args
    return found
