"""Partitioners: which client gets which rows.

Every partition is disjoint and complete, and leaves no client empty. None draws again until it
likes the result, so the time depends on the sizes alone.
"""

import math
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcore.errors import InvalidInput
from fedcore.seeds import numpy_generator

Rows: TypeAlias = NDArray[np.int64]


class _Named(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    """Experiment files choose a partitioner by its `name`."""


class _Drawn(_Named, frozen=True):
    """A partition that is drawn at random, for a chosen number of clients."""

    def split(self, labels: ArrayLike, clients: int, *, seed: int = 0) -> dict[str, Rows]:
        """Each client's row numbers, ascending, given one label for each row."""
        values = np.asarray(labels)
        if clients < 1:
            raise InvalidInput(f"clients is {clients}, but must be at least 1.")
        if clients > len(values):
            raise InvalidInput(
                f"There are more clients ({clients:,}) than training rows ({len(values):,}). "
                f"Ask for at most {len(values):,} clients."
            )
        owners = self._owners(values, clients, numpy_generator(seed, "partition"))
        width = len(str(clients - 1))
        return {f"client-{n:0{width}}": rows for n, rows in enumerate(rows_by_owner(owners))}

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        """The number of the client that gets each row."""
        raise NotImplementedError


class IID(_Drawn, frozen=True, tag="iid"):
    """Equal shares, drawn without regard to the label."""

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        return random.permutation(len(labels)) % clients


class Dirichlet(_Drawn, frozen=True, tag="dirichlet"):
    """Label skew: each class is shared out in proportions drawn from Dirichlet(`alpha`).

    A small `alpha` leaves each class with few clients. With `balance`, a client that has reached
    the mean size gets none of the remaining classes, as in NIID-Bench.
    """

    alpha: float = 0.5
    balance: bool = False

    def __post_init__(self) -> None:
        _check_alpha(self.alpha)

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        owners = np.empty(len(labels), np.int64)
        sizes = np.zeros(clients, np.int64)
        for rows in rows_by_owner(np.unique(labels, return_inverse=True)[1]):
            has_room = sizes < (len(labels) / clients if self.balance else math.inf)
            drawn = _draw_owners(len(rows), int(has_room.sum()), self.alpha, random)
            owners[rows] = np.flatnonzero(has_room)[drawn]
            sizes += np.bincount(owners[rows], minlength=clients)
        return _fill_empty(owners, clients, random)


class LabelShards(_Drawn, frozen=True, tag="shards"):
    """McMahan et al.'s split: sort by label, cut into equal shards, deal `per_client` to each."""

    per_client: int = 2

    def __post_init__(self) -> None:
        if self.per_client < 1:
            raise InvalidInput(f"per_client is {self.per_client}, but must be at least 1.")

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        shards = clients * self.per_client
        if shards > len(labels):
            raise InvalidInput(
                f"{clients:,} clients of {self.per_client} shards need {shards:,} training rows, "
                f"and there are {len(labels):,}. Ask for fewer clients or shards."
            )
        shuffled = random.permutation(len(labels))
        by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
        dealt = random.permutation(shards) % clients
        owners = np.empty(len(labels), np.int64)
        owners[by_label] = dealt[np.arange(len(labels)) * shards // len(labels)]
        return owners


class QuantitySkew(_Drawn, frozen=True, tag="quantity"):
    """The same mix of labels everywhere, in sizes drawn from Dirichlet(`alpha`)."""

    alpha: float = 0.5

    def __post_init__(self) -> None:
        _check_alpha(self.alpha)

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        return _fill_empty(_draw_owners(len(labels), clients, self.alpha, random), clients, random)


class ByColumn(_Named, frozen=True, tag="column"):
    """One client for each value of `column` (a name, or a number from 1), which is no input."""

    column: str | int


class ByFile(_Named, frozen=True, tag="file"):
    """One client for each file, or for each group of an HDF5 file."""


Partitioner: TypeAlias = IID | Dirichlet | LabelShards | QuantitySkew | ByColumn | ByFile


def rows_by_owner(owners: Rows) -> list[Rows]:
    """The row numbers of owner 0, of owner 1, and so on."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])


def _check_alpha(alpha: float) -> None:
    if not 0 < alpha < math.inf:
        raise InvalidInput(f"alpha is {alpha}, but must be a finite number above 0.")


def _draw_owners(rows: int, clients: int, alpha: float, random: np.random.Generator) -> Rows:
    shares = random.dirichlet(np.full(clients, alpha))
    # One random offset rounds every share up or down without favouring any client.
    marks = (random.permutation(rows) + random.random()) / rows
    return np.searchsorted(np.cumsum(shares)[:-1], marks, side="right")


def _fill_empty(owners: Rows, clients: int, random: np.random.Generator) -> Rows:
    """Give each empty client one row, taken from clients that keep at least one."""
    shuffled = random.permutation(len(owners))
    taken, kept = np.unique(owners[shuffled], return_index=True)
    empty = np.setdiff1d(np.arange(clients), taken)
    owners[np.delete(shuffled, kept)[: len(empty)]] = empty
    return owners
