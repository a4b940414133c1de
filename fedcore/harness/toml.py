"""Reading TOML as editors save it."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcore.data.files import decoded
from fedcore.errors import InvalidInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 32

_TOO_DEEP = f"Its keys, lists or tables are nested too deeply: the limit is {MAX_DEPTH} levels."
_TOO_LARGE = "must lie between -2**63 and 2**63 - 1"
_NAME = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[\[{{,])[ \t]*+(?:{_NAME}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}")

_HINTS = {
    r"[\u2018\u2019\u201c\u201d]": 'Use straight quotes ("), not curly ones.',
    r"\xa0": "Replace its non-breaking spaces with plain ones.",
    r'"[^"]*\\': "Put a path with backslashes in single quotes, or write it with /.",
    r"=\s*\d+,\d": "Write a number with a decimal point, and with no commas.",
    r"=\s*-?\.\d": "Write a 0 before the decimal point.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*(?!true|false)[A-Za-z./~$]": "Put text in quotes.",
    r"^\s*[\w.]+\s*:": "Write key = value, not key: value.",
}


def read_toml(path: str | Path, kind: str = "experiment") -> dict[str, Any]:
    """Read a TOML file as editors save it, with a hint for each common mistake.

    A file may have up to 1 MiB, 32 levels of nesting, and signed whole numbers of 64 bits.

    Args:
        path: The file.
        kind: What an error calls the file, such as `"schema"`.
    """
    path = Path(path)
    if path.is_dir():
        fix = " Resume a run with --run-dir, or give data with --data." * (kind == "experiment")
        raise InvalidInput(f"This is a folder, not the {kind} file.{fix}")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"The {kind} file cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InvalidInput(f"This is over 1 MiB, so not the {kind} file. Give data with --data.")
    lines = re.split(r"\r\n?|\n", decoded(raw, "This file", legacy=["cp1252"])[0])
    try:
        return parse_toml("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = lines[int(at[1]) - 1 if at else -1].strip(" \t")
        hint = next((hint for form, hint in _HINTS.items() if re.search(form, line)), "")
        if path.suffix.lower() != ".toml":
            hint = "If this file is data, give it with --data."
        raise InvalidInput(f"This is not valid TOML: {error}: {line[:80]!r}. {hint}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads` within the limits. Its time grows with the square of a key's dots."""
    if _DEEP_KEY.search(text):
        raise InvalidInput(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python refuses to read an integer of thousands of digits.
        raise InvalidInput(f"A whole number {_TOO_LARGE}.") from None
    check_limits(table)
    return table


def check_limits(value: object, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    """Refuse nesting and integers that a run's log could not hold."""
    if depth > MAX_DEPTH:
        raise InvalidInput(_TOO_DEEP)
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_limits(item, (*keys, str(key)), depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            check_limits(item, keys, depth + 1)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidInput(f"{'.'.join(keys)} is too large: a whole number {_TOO_LARGE}.")
