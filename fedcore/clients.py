"""The clients of a federation: their names and their data."""

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, overload

import numpy as np
import xxhash
from msgspec import Struct, structs

from fedcore.errors import InvalidInput
from fedcore.settings.checks import whole_number

ClientId = str | int
"""A client's name."""


class ClientData(Struct, frozen=True):
    """One client's data, in up to three splits.

    Each split is a `DataLoader`, a `Dataset`, `(X, y)`, or anything else that the task takes.
    """

    train: Any = None
    """What the client trains on. A client without it is only tested."""
    val: Any = None
    """Data on which the global model is tested, for the "val" metrics. A trainer may ask for it
    too.
    """
    test: Any = None
    """Data on which the global model is tested, for the "test" metrics."""
    batch_size: int = 32
    """The batch size of the loader that is built when a function or Lightning needs one, and the
    split is not one. `LocalSGD` has its own setting.
    """

    def __post_init__(self) -> None:
        if isinstance(self.batch_size, np.integer):  # A `DataLoader` takes only Python's.
            structs.force_setattr(self, "batch_size", int(self.batch_size))


def is_loader_or_dataset(value: Any) -> bool:
    """Whether the value is a `DataLoader` or a `Dataset`, of torch or of another library."""
    return any(base.__name__ in ("DataLoader", "Dataset") for base in type(value).__mro__)


def as_client_data(client: ClientId, data: Any) -> ClientData:
    """Return a client's data as `ClientData`. A dict may name the splits, and anything else is the
    training data.
    """
    if isinstance(data, ClientData):
        return data
    if isinstance(data, Mapping) and data.keys() & {"train", "val", "test"}:
        splits = {"val" if k in ("valid", "validation") else k: v for k, v in data.items()}
        for key in splits.keys() - set(ClientData.__struct_fields__):
            raise InvalidInput(
                f"Client {client!r} has the split {key!r}. Name them 'train', 'val' and 'test', "
                "or pass all of it to the trainer with ClientData(train=...)."
            )
        return ClientData(**splits)
    first: Any = data[0] if isinstance(data, tuple | list) and data else None
    # `((X, y), (X_test, y_test))` would pass for two batches to train on.
    pairs = type(data) is type(first) is tuple and len(data) in (2, 3) and len(first) == 2
    if is_loader_or_dataset(first) or (pairs and all(getattr(each, "ndim", 0) for each in first)):
        raise InvalidInput(
            f"Client {client!r} has several loaders or data sets. Say what each is for: "
            "ClientData(train=..., val=..., test=...)."
        )
    return ClientData(train=data)


class LazyClients(Mapping[int, ClientData]):
    """Clients `0` to `count - 1`, whose data is loaded only when they have a turn.

    Memory does not grow with their number, since not even their names are listed.

    ```python
    import torch

    from fedcore import LazyClients

    clients = LazyClients(1_000_000, lambda client: (torch.randn(20, 3), torch.randn(20, 1)))
    ```

    Args:
        count: How many clients there are.
        load: A function from a client's number to its data, which a worker calls each time that it
            needs the data. The global generators are seeded for the client first, so random data is
            the same each time.
    """

    def __init__(self, count: int, load: Callable[[int], Any]) -> None:
        if not callable(load):
            raise InvalidInput(
                "LazyClients takes a function from a client's number to its data, not a "
                f"{type(load).__name__}. Data that is loaded already can go in clients= itself."
            )
        self._names = range(whole_number("The count of LazyClients", count, at_least=0))
        self._load = load

    def __contains__(self, client: object) -> bool:  # `Mapping`'s own would load the data.
        return isinstance(client, Integral) and int(client) in self._names

    def __getitem__(self, client: int) -> ClientData:
        if client not in self:
            raise KeyError(client)
        return as_client_data(client, self._load(int(client)))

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

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        if not len(self) or not isinstance(name, type(self[0])):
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

    @cached_property
    def digest(self) -> str:
        """A hash of the names, by which a resumed run notices other clients."""
        return xxhash.xxh3_64_hexdigest(repr(self._array().tolist()).encode())

    def changed(self, added: Collection[ClientId], removed: Collection[ClientId]) -> "Roster":
        """Return a roster with these names added and removed."""
        new = {name for name in added if name not in self}
        gone = [bisect.bisect_left(self, name) for name in removed if name in self]
        if not (new or gone):
            return self
        more, roster = _sorted_names([*self[:1], *new]), Roster(())
        more = more[more != self[0]] if len(self) else more
        kept = np.delete(self._array(), gone) if len(self) else more[:0]
        roster._names = np.sort(np.concatenate([kept, more]), kind="stable")
        return roster

    def difference(self, other: "Roster") -> list[ClientId]:
        """Return the names that this roster has and `other` lacks."""
        return sorted(set(self._array().tolist()) - set(other._array().tolist()))

    def _array(self) -> Any:
        return np.arange(len(self)) if isinstance(self._names, range) else self._names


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
