"""Which rows are held out for testing, and which client each row belongs to."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data.examples import Examples
from fedcore.data.partition import IID, ByColumn, ByFile, Partitioner, Rows, rows_by_owner
from fedcore.data.targets import spellings
from fedcore.data.wording import counted
from fedcore.errors import InvalidInput
from fedcore.seeds import numpy_generator

_DEFAULT_CLIENTS = 10


class Sites(msgspec.Struct, frozen=True):
    """Clients that the data itself names."""

    names: Sequence[str]
    owners: Rows
    """For each row, an index into `names`."""

    def share(self, rows: NDArray[np.bool_]) -> dict[str, Rows]:
        """The chosen rows of each site that has any."""
        numbers = np.flatnonzero(rows)
        groups = zip(self.names, rows_by_owner(self.owners[numbers]), strict=False)
        return {name: numbers[group] for name, group in groups if len(group)}


def default_partition(examples: Examples, clients: int | None, notes: list[str]) -> Partitioner:
    files = len({part.name for part in examples.parts if not part.is_test})
    if files > 1 and clients not in (None, files):
        notes.append(
            f"The {files} sources were pooled and dealt to {counted(clients or 0, 'client')}."
        )
    return ByFile() if files > 1 and clients in (None, files) else IID()


def find_sites(examples: Examples, partition: Partitioner, notes: list[str]) -> Sites:
    """The sites that a column names, or else the files."""
    if not isinstance(partition, ByColumn):
        names = {name: n for n, name in enumerate(dict.fromkeys(p.name for p in examples.parts))}
        return Sites(list(names), examples.by_row([names[part.name] for part in examples.parts]))
    (key,) = examples.keys(partition.column, "partition")
    columns = examples.column(key, "partition")
    for column in columns:
        if "" in column.keys:
            raise column.fault(column.keys.index(""), "names no client. Fill it in")
    spelled = spellings(columns, notes)
    numbers = {value: number for number, value in enumerate(spelled)}
    owners = np.array([numbers[value] for column in columns for value in column.keys])
    return Sites(list(spelled.values()), owners)


def hold_out(sites: Sites, classes: NDArray[Any], fraction: float, seed: int) -> NDArray[np.bool_]:
    """The test rows: the same share of each class at each site, but never all of a site's rows."""
    shuffled = numpy_generator(seed, "hold out").permutation(len(classes))
    order = np.lexsort((shuffled, classes, sites.owners))
    is_test = np.empty(len(order), bool)
    is_test[order] = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    owners, first_rows = np.unique(sites.owners, return_index=True)
    is_test[first_rows[~np.isin(owners, sites.owners[~is_test])]] = False
    return is_test


def deal(
    partition: Partitioner,
    sites: Sites,
    strata: Rows,
    training: NDArray[np.bool_],
    clients: int | None,
    seed: int,
) -> dict[str, Rows]:
    """Each client's training rows."""
    if isinstance(partition, ByColumn | ByFile):
        shares = sites.share(training)
        if clients not in (None, len(shares)):
            raise InvalidInput(
                f"clients is {clients}, but the partition gives {len(shares)}. Leave `clients` out."
            )
        return shares
    rows = np.flatnonzero(training)
    count = min(_DEFAULT_CLIENTS, len(rows)) if clients is None else clients
    return {
        name: rows[own] for name, own in partition.split(strata[rows], count, seed=seed).items()
    }
