"""LEAF's JSON: {"users": [...], "user_data": {user: {"x": [...], "y": [...]}}}."""

import codecs
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fedcore.data.sources.part import Part
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_FEMNIST = (28, 28)


class _LeafFile(msgspec.Struct):
    users: list[str | int]
    user_data: dict[str, msgspec.Raw]


class _LeafUser(msgspec.Struct):
    x: list[Any]
    y: list[Any]


def is_leaf(data: bytes) -> bool:
    """A table in JSON is a list, or has a record on each of several lines."""
    first_line, _, rest = data[:10_000].removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    one_object = first_line.startswith(b"{") and not rest.lstrip().startswith(b"{")
    return one_object and b'"user_data"' in data and b'"users"' in data


def read_leaf(data: bytes, source: str, options: TableOptions, notes: list[str]) -> list[Part]:
    """A part for each user."""
    parts, empty, place = [], [], source
    try:
        file = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_LeafFile)
        for name in dict.fromkeys(map(str, file.users)):
            place = f"{source}, user {name!r}"
            if name not in file.user_data:
                raise InvalidInput(f"{place} is not in user_data. Make the file again.")
            user = msgspec.json.decode(file.user_data[name], type=_LeafUser)
            if len(user.x) != len(user.y):
                raise InvalidInput(
                    f"{place} has {len(user.x):,} examples but {len(user.y):,} labels."
                )
            if user.x:
                parts.append(replace(_part(name, place, user, options), named=True))
            else:
                empty.append(name)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidInput(f"{place} is not in LEAF's layout: {error}.") from None
    if empty:
        notes.append(f"{source}: left out the users with no examples, {listed(empty)}.")
    return parts


def _part(name: str, source: str, user: _LeafUser, options: TableOptions) -> Part:
    x = [
        row[-1] if isinstance(row, list) and row and isinstance(row[-1], str) else row
        for row in user.x
    ]
    classes = () if all(isinstance(label, int | str) for label in user.y) else None
    if all(isinstance(row, str) for row in x):
        return replace(_text_part(name, source, x, user.y, options), classes=classes)
    try:
        values, y = np.array(user.x, np.float32), np.array(user.y)
    except (ValueError, TypeError, OverflowError):
        raise InvalidInput(
            f"{source}: each x must be a text, or numbers in one shape, with one y. Read other "
            "data in a function of your own, and give it to Federation as `clients`."
        ) from None
    if values.shape[1:] == (_FEMNIST[0] * _FEMNIST[1],):
        values = values.reshape(-1, *_FEMNIST)
    return replace(Part.of_arrays(name, source, values, {"y": y}, options), classes=classes)


def _text_part(name: str, source: str, x: list[str], y: list[Any], options: TableOptions) -> Part:
    if x[0].lower().endswith((".jpg", ".png")):
        raise InvalidInput(
            f"{source} has the names of images, such as {x[0]!r}. Put the images in folders as "
            "USER/CLASS/IMAGE, and give the folder that holds those."
        )
    characters = all(isinstance(label, str) and len(label) == 1 for label in y)
    if characters and len(set(map(len, x))) == 1 and x[0] and not "".join(y).isdigit():
        points = np.array(x).view(np.int32).reshape(len(x), -1)
        table = Table.of_names(source, {"y": y}, options)
        return Part(name, table, points, label="y", prepared=True)
    return Part(name, Table.of_values(source, {"x": x, "y": y}, options), label="y")
