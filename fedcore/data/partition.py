"""Partitioners: which client gets which rows.

It is common to draw a partition again until no client is empty. These do not, because that can take
for ever.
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
        """Split rows of your own among `clients`, given one label for each row.

        Returns:
            Each client's row numbers in ascending order, by the client's name.
        """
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
    """Gives each client an equal, random share of the rows.

    An experiment file calls it `iid`.
    """

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        return random.permutation(len(labels)) % clients


class Dirichlet(_Drawn, frozen=True, tag="dirichlet"):
    """Skews the labels: each class is split in proportions drawn from a Dirichlet distribution.

    An experiment file calls it `dirichlet`.
    """

    alpha: float = 0.5
    """The concentration. A small one leaves each class with few clients."""
    balance: bool = False
    """Whether a client that has reached the mean size gets no further class, as in NIID-Bench."""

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
    """Sorts the rows by label and cuts them into equal shards, as in the FedAvg paper.

    An experiment file calls it `shards`.
    """

    per_client: int = 2
    """How many shards each client gets."""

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
    """Gives all clients the same mix of labels, in sizes drawn from a Dirichlet distribution.

    An experiment file calls it `quantity`.
    """

    alpha: float = 0.5
    """The concentration. A small one makes the sizes very unequal."""

    def __post_init__(self) -> None:
        _check_alpha(self.alpha)

    def _owners(self, labels: NDArray[Any], clients: int, random: np.random.Generator) -> Rows:
        return _fill_empty(_draw_owners(len(labels), clients, self.alpha, random), clients, random)


class ByColumn(_Named, frozen=True, tag="column"):
    """Makes a client of the rows that share a value of one column.

    An experiment file calls it `column`.
    """

    column: str | int
    """The column's name, or its number from 1. It is not an input of the model."""


class ByFile(_Named, frozen=True, tag="file"):
    """Makes a client of each file, HDF5 group, LEAF user or site's image folder.

    A client is named by what sets its path apart: `va` for `processed.va.data` beside
    `processed.cleveland.data`. An experiment file calls it `file`.
    """


Partitioner: TypeAlias = IID | Dirichlet | LabelShards | QuantitySkew | ByColumn | ByFile
"""Any of the ways to split rows among clients.

Every training row goes to exactly one client. A client that a random draw leaves empty gets one row
from a client that can spare it, and more clients than rows is an error. For regression, the tenths
of the label's values stand in for classes. With several label columns, a row's set of labels does,
or the first quantity.
"""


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
