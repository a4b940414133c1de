"""Noticing and undoing a trainer's changes to a model, other than to its weights."""

import logging
import pickle
import random
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import chain, zip_longest
from numbers import Number
from operator import is_
from pathlib import PurePath
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.weights.modules import unwrap

_UNCHANGING = (
    *(Number, str, bytes, range, frozenset, type(None), Enum, PurePath, weakref.ref),
    *(torch.dtype, torch.device, torch.ScriptObject, ModuleType, logging.Logger),
)
_TOKENIZERS = ("tokenizers", "sentencepiece")
"""Their objects are large, and each call sets all that it depends on."""
_MOST_PICKLED = 16 << 20
_TABLES = ("_modules", "_parameters", "_buffers")


class Attributes:
    """A shallow copy of each container that can be reached from the model."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        """Every tensor that was met, by its path."""
        self._empty: list[Any] = []
        self._empty_paths: list[str] = []
        self._filled: list[tuple[str, Any, list[Any]]] = []
        self._opaque: list[tuple[str, Any, bytes]] = []
        seen: set[int] = set()
        waiting: list[tuple[str, Any]] = [("", model)]
        while waiting:
            path, value = waiting.pop()
            if not isinstance(value, _UNCHANGING) and id(value) not in seen:
                seen.add(id(value))
                waiting += self._record(path, value)
        filled = [container for _, container, _ in self._filled]
        self._views = [*filled, *(dict.values(each) for each in filled if isinstance(each, dict))]
        self._lengths, self._items = [*map(len, self._views)], [*chain(*self._views)]

    def touched(self) -> bool:
        """Whether any container holds other objects now. It is far quicker than `undo`."""
        if any(self._empty) or [*map(len, self._views)] != self._lengths:
            return True
        return not all(map(is_, chain(*self._views), self._items))

    def undo(self, *, touched: bool = True) -> tuple[list[str], bool]:
        """Put everything back. Returns the paths at which numbers had changed, and whether that
        was all: an object that cannot be put back needs a new model."""
        changed = self._refill() if touched else []
        stuck = [path for path, value, saved in self._opaque if _pickled(value) != saved]
        return changed + stuck, not stuck

    def _refill(self) -> list[str]:
        changed: list[str] = []
        if any(self._empty):
            for path, container in zip(self._empty_paths, self._empty, strict=True):
                if container:
                    changed += _differences(path, container, [])
                    container.clear()
        for path, container, saved in self._filled:
            now = _contents(container)
            if len(now) != len(saved) or not all(map(is_, now, saved)):
                changed += _differences(path, container, saved)
                container.clear()
                if isinstance(container, dict):
                    for key, value in _pairs(saved):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(saved)
        return changed

    def _record(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what lies inside it."""
        if isinstance(value, Tensor):
            self.tensors[path] = value
            return []
        if isinstance(value, dict | list | set | deque):
            if value:
                self._filled.append((path, value, _contents(value)))
            else:
                self._empty.append(value)
                self._empty_paths.append(path)
        if isinstance(value, dict | list | set | deque | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(_joined(path, k), v) for k, v in items if not isinstance(v, _UNCHANGING)]
        if callable(value) and not isinstance(value, nn.Module):
            return []
        if hasattr(value, "__dict__") and not isinstance(value, random.Random):
            return [(path, vars(value))]
        if not type(value).__module__.startswith(_TOKENIZERS) and (saved := _pickled(value)):
            self._opaque.append((path, value, saved))
        return []


def same_values(left: Tensor, right: Tensor) -> bool:
    """NaN equals NaN, and a cast or a move of `left` counts as no change."""
    if left.shape != right.shape:
        return False
    left = left.to(right.device, right.dtype)
    return torch.equal(left, right) or bool(
        ((left == right) | (left != left) & (right != right)).all()
    )


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _pairs(contents: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True)


def _joined(path: str, key: object) -> str:
    return path if key in _TABLES else f"{path}.{key}" if path else str(key)


def _differences(path: str, container: Any, saved: list[Any]) -> list[str]:
    if not isinstance(container, dict):
        return [path] * any(_is_new_state(*pair) for pair in zip_longest(saved, container))
    before = dict(_pairs(saved))
    return [_joined(path, k) for k, v in container.items() if _is_new_state(before.get(k), v)]


def _is_new_state(old: Any, new: Any) -> bool:
    """Flags, hooks, added layers and what autograd made in the last step are not."""
    if new is old:
        return False
    if isinstance(new, Tensor):
        if new.requires_grad or new.layout is not torch.strided:
            return False
        return not isinstance(old, Tensor) or not same_values(old, new)
    if isinstance(new, nn.Module):
        return isinstance(old, nn.Module) and type(unwrap(new)) is not type(unwrap(old))
    if isinstance(new, list | tuple | deque):
        before = old if isinstance(old, list | tuple | deque) else ()
        return any(_is_new_state(*pair) for pair in zip_longest(before, new))
    if isinstance(new, Number) and not isinstance(new, bool):
        return not isinstance(old, Number) or new != old
    return hasattr(new, "__array_interface__") and _pickled(new) != _pickled(old)


def _pickled(value: Any) -> bytes | None:
    """Only to tell whether it has changed."""
    with suppress(Exception):
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if getattr(value, "nbytes", 0) <= _MOST_PICKLED:
            return pickle.dumps(value)
    return None
