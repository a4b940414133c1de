"""Which rows are held out for testing, and which client each row belongs to."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data.codes import match_of
from fedcore.data.examples import Examples
from fedcore.data.partition import IID, ByColumn, ByFile, Partitioner, Rows, rows_by_owner
from fedcore.data.tables.column import Column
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
    _check_filled(columns := examples.column(key, "partition"), "client")
    spelled = spellings(columns, match := match_of(columns), notes)
    numbers = {value: number for number, value in enumerate(spelled)}
    owners = np.concatenate([column.keys_by(match).numbered(numbers) for column in columns])
    return Sites(list(spelled.values()), owners)


def find_groups(examples: Examples, name: str | int) -> Rows:
    """For each row the number of its group.

    One value is one group, in whichever file and spelling: joining two patients does no harm.
    """
    (key,) = examples.keys(name, "group")
    columns = examples.column(key, "group")
    if not any(column.sample.wordy.any() or column.wordy.any() for column in columns):
        values = np.concatenate([column.numbers for column in columns])
        if (np.abs(values) < 2**53).all():  # Neither missing nor too long for a float.
            return np.unique(values, return_inverse=True)[1]
    _check_filled(columns, "group")
    keys = [column.keys for column in columns]
    numbers = {key: n for n, key in enumerate(sorted({key for k in keys for key in k.levels}))}
    return np.concatenate([each.numbered(numbers) for each in keys])


def _check_filled(columns: Sequence[Column], of: str) -> None:
    for column in columns:
        if not (filled := column.keys.filled).all():
            raise column.fault(int(filled.argmin()), f"names no {of}. Fill it in")


def hold_out(
    sites: Sites, classes: Rows, groups: Rows | None, fraction: float, seed: int
) -> NDArray[np.bool_]:
    """The test rows: the same share of each class at each site, but never all of a site's rows.

    With `groups` it is a share of those, each of which counts as its first row.
    """
    units = slice(None) if groups is None else np.unique(groups, return_index=True)[1]
    strata = (sites.owners * (classes.max() + 1) + classes)[units]
    order = np.empty(len(strata), np.int64)
    order[numpy_generator(seed, "hold out").permutation(len(order))] = np.arange(len(order))
    order = order[strata[order].argsort(kind="stable")]
    is_test = np.empty(len(order), bool)
    is_test[order] = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    groups = np.arange(len(order)) if groups is None else groups
    training = np.bincount(sites.owners, ~is_test[groups])
    if not training.all():
        owners, first_rows = np.unique(sites.owners, return_index=True)
        is_test[groups[first_rows[training[owners] == 0]]] = False
    return is_test[groups]


def deal(
    partition: Partitioner,
    sites: Sites,
    strata: Rows,
    groups: Rows | None,
    training: NDArray[np.bool_],
    clients: int | None,
    seed: int,
) -> dict[str, Rows]:
    """Each client's training rows. A partition that is drawn keeps each group whole."""
    if isinstance(partition, ByColumn | ByFile):
        shares = sites.share(training)
        if clients not in (None, len(shares)):
            raise InvalidInput(
                f"clients is {clients}, but the partition gives {len(shares)}. Leave `clients` out."
            )
        return shares
    rows = np.flatnonzero(training)
    if groups is None:
        count = min(_DEFAULT_CLIENTS, len(rows)) if clients is None else clients
        return {n: rows[own] for n, own in partition.split(strata[rows], count, seed=seed).items()}
    _, first_rows, group_of = np.unique(groups[rows], return_index=True, return_inverse=True)
    count = min(_DEFAULT_CLIENTS, len(first_rows)) if clients is None else clients
    if count > len(first_rows):
        raise InvalidInput(
            f"There are more clients ({count:,}) than groups to train on ({len(first_rows):,}). "
            f"Ask for at most {len(first_rows):,} clients."
        )
    dealt = partition.split(strata[rows[first_rows]], count, seed=seed)
    owners = np.empty(len(first_rows), np.int64)
    for number, own in enumerate(dealt.values()):
        owners[own] = number
    return {n: rows[own] for n, own in zip(dealt, rows_by_owner(owners[group_of]), strict=True)}
