"""The settings that a user gave a command, so that it can say which of them it does not use."""

import argparse
from typing import Any

from fedcore.cli.options import FLAG_OF_KEY, assignments
from fedcore.harness import read_toml
from fedcore.harness.registry import is_reference


def given_settings(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, *, in_file: bool = True
) -> dict[str, str]:
    """List the settings that a user gave, so that a command can say which it does not use.

    Returns:
        How each was written, by its dotted key. A command's own flags are under `flag.NAME`. The
            experiment file's keys are left out unless `in_file` is set.
    """
    file, given = arguments.experiment if in_file else None, dict[str, str]()
    written = {} if file is None or is_reference(str(file)) else read_toml(file)
    for key, value in (*written.items(), *assignments(arguments)):
        given |= {each: each for each in _keys(key, value)}
    for name, value in vars(arguments).items():
        if name in FLAG_OF_KEY and value is not None:
            given[name] = FLAG_OF_KEY[name]
        elif name != "set" and value != parser.get_default(name):
            given[f"flag.{name}"] = "--" + name.replace("_", "-")
    return given


def _keys(key: str, value: Any) -> list[str]:
    """`[data]` and `[task]` go key by key, since a coordinator uses some and a site others."""
    if key in ("data", "task") and isinstance(value, dict):
        return [f"{key}.{inner}" for inner in value]
    return [key]
