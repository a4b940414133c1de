"""The `config` of a command, as the log holds it and as a trainer gets it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import msgpack

from fedcore.errors import InvalidInput
from fedcore.events import RunConfigured
from fedcore.stores import event_codec

_SCALARS = (type(None), bool, int, float, str, bytes)


def as_logged(config: Any) -> tuple[dict[str, Any], list[list[Any]]]:
    """A `RunConfigured`'s `config` and `tuples`. What would come back changed is refused."""
    tuples: list[list[Any]] = []

    def scalar(value: Any) -> Any:
        if type(value := value.item() if isinstance(value, np.generic) else value) not in _SCALARS:
            raise TypeError(f"it holds a {type(value).__name__}")
        return value

    def plain(value: Any, path: list[Any]) -> Any:
        if isinstance(value, Mapping):
            return {scalar(key): plain(item, [*path, scalar(key)]) for key, item in value.items()}
        if type(value) is tuple:
            tuples.append(path)
        elif type(value) is not list:
            return scalar(value)
        return [plain(item, [*path, index]) for index, item in enumerate(value)]

    try:
        if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
            raise TypeError("it is no dict by name")
        logged = plain(config, []), tuples
        if (size := len(msgpack.encode(logged))) > event_codec.MAX_BYTES:
            raise ValueError(f"it takes {size:,} bytes")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInput(
            f"config cannot be logged: {error}. Pass a small dict of numbers, text, lists, tuples "
            "and dicts."
        ) from None
    return logged


def as_given(command: RunConfigured) -> dict[str, Any]:
    tuples = set(map(tuple, command.tuples))

    def restored(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            return {key: restored(item, (*path, key)) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        items = [restored(item, (*path, index)) for index, item in enumerate(value)]
        return tuple(items) if path in tuples else items

    return {key: restored(value, (key,)) for key, value in command.config.items()}
