"""Clients: their names and their data."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, overload

import numpy as np
from msgspec import Struct

from fedcore.errors import InvalidInput

ClientId = str | int


class ClientData(Struct, frozen=True):
    """One client's data: each split is a `DataLoader`, a `Dataset`, or what the task takes.

    `batch_size` is used only when a function asks for a `DataLoader` and the split is not one.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    batch_size: int = 32


class LazyClients(Mapping[int, ClientData]):
    """Clients `0` to `count - 1`, whose data `load` makes in a worker when it is needed."""

    def __init__(self, count: int, load: Callable[[int], ClientData]) -> None:
        self._names = range(count)
        self._load = load

    def __getitem__(self, client: int) -> ClientData:
        if not isinstance(client, int) or client not in self._names:
            raise KeyError(client)
        return self._load(client)

    def __iter__(self) -> Iterator[int]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Roster(Sequence[ClientId]):
    """The clients' names, sorted, so that the order they were listed in changes nothing.

    They are held in one array: a million names cost 16 MB and no Python objects.
    """

    def __init__(self, clients: Iterable[Any]) -> None:
        self._names: Any = range(len(clients)) if isinstance(clients, LazyClients) else None
        if self._names is None:
            self._names = _sorted_names(clients)
        if not len(self._names):
            raise InvalidInput("There are no clients. Pass clients={name: ClientData(train=...)}.")

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, type(self[0])):
            return False
        place = bisect.bisect_left(self, name)
        return place < len(self) and self[place] == name

    @overload
    def __getitem__(self, index: int) -> ClientId: ...
    @overload
    def __getitem__(self, index: slice) -> list[ClientId]: ...
    def __getitem__(self, index: int | slice) -> ClientId | list[ClientId]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        name = self._names[index]
        return name if isinstance(name, str) else int(name)


def _sorted_names(clients: Iterable[Any]) -> Any:
    textual = isinstance(next(iter(clients), ""), str)

    def checked(name: Any) -> Any:
        if isinstance(name, str if textual else Integral):
            return name
        raise InvalidInput(
            f"The client name {name!r} cannot be used. Name all clients with strings, "
            "or all with integers."
        )

    try:
        names = np.fromiter(map(checked, clients), np.dtypes.StringDType() if textual else np.int64)
    except (OverflowError, UnicodeError) as error:
        raise InvalidInput(f"Client names must be valid text or 64-bit integers: {error}") from None
    names.sort(kind="stable")
    repeated = names[1:][names[1:] == names[:-1]]
    if len(repeated):
        raise InvalidInput(f"The client {repeated[0]!r} is listed twice. List each client once.")
    return names
