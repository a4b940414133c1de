"""Letting a script's classes reach the processes that a worker starts, such as a loader's.

A worker got them by value, so `multiprocessing`, which sends them by name, would not find them.
"""

import pickle
import sys
from functools import reduce
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from fedcore.work import pickling


def install() -> None:
    """Only for a process that fedcore started, and those that it starts in turn."""
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]


def _by_value(pickler: pickle.Pickler, value: Any) -> Any:
    if not isinstance(value, type | FunctionType) or value.__module__ in ("builtins", None):
        return NotImplemented
    module = sys.modules.get(value.__module__)
    names = value.__qualname__.split(".")
    if reduce(lambda owner, name: getattr(owner, name, None), names, module) is value:
        return NotImplemented
    return _loaded, (pickling.dumps(value.__qualname__, value),)


def _loaded(data: bytes) -> Any:
    install()  # For the way back: a batch may be of the script's own class.
    return pickle.loads(data)
