"""Encoding what many jobs share only once."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_KEYS = itertools.count()


class Encoded(Generic[T]):
    """An object as it is sent to workers. Its `key` tells it apart from all others."""

    def __init__(self, source: object, cache: "BroadcastCache[T]") -> None:
        self.key = next(_KEYS)
        self._source = source  # While it lives, nothing else can have its `id`.
        self._cache = cache
        self._made: list[T] = []

    @property
    def value(self) -> T:
        """The encoded form, which is made when it is first needed."""
        if not self._made:
            self._made.append(self._cache.encode(self._source))
            if self._cache.release is not None:
                weakref.finalize(self, self._cache.release, *self._made)
        return self._made[0]


class BroadcastCache(Generic[T]):
    """Encodes an object once, however many jobs share it.

    Args:
        encode: Makes the form in which an object is sent.
        release: Is given that form once no job holds it and it is not the newest.
    """

    def __init__(
        self, encode: Callable[[Any], T], release: Callable[[T], object] | None = None
    ) -> None:
        self.encode = encode
        self.release = release
        self._held: weakref.WeakValueDictionary[int, Encoded[T]] = weakref.WeakValueDictionary()
        self._newest: Encoded[T] | None = None

    def get(self, source: object) -> Encoded[T]:
        """Give the `Encoded` of this very object, by identity."""
        self._newest = self._held.get(id(source))
        if self._newest is None:
            self._newest = self._held[id(source)] = Encoded(source, self)
        return self._newest

    def clear(self) -> None:
        """Let go of the newest object."""
        self._newest = None
