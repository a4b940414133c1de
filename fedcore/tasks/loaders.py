"""A loader for a function that wants one, and a data set for a function that wants that.

Over plain tensors our loader gathers each batch in one call, where torch would index row by row and
stack the rows again. The batches and the draws on the random generators stay exactly torch's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fedcore.tasks.annotations import lineage
from fedcore.weights import is_plain
from fedcore.work.examples import drawn_rows, length_of


def as_loader(rows: Any, batch_size: int, *, shuffle: bool) -> Any:
    """Return a `DataLoader` over a data set. Anything else is taken to hold batches, and is
    returned as it is.

    Over a `TensorDataset`, or a `Subset` of one, the loader gathers each batch in one call. Its
    batches and random draws are the same as those of a plain `DataLoader`.
    """
    if isinstance(rows, Dataset) or "Dataset" in lineage(type(rows)):
        return loader_for(rows, batch_size, shuffle=shuffle)
    return rows


def columns_of(data: Dataset[Any] | DataLoader[Any]) -> Any:
    """Return all rows of a data set or a loader as one batch, in the data set's order."""
    rows: Any = rows_of(data) if isinstance(data, DataLoader) else data
    if type(rows) is TensorDataset:
        return rows.tensors
    if isinstance(rows, IterableDataset):
        return default_collate(list(rows))
    return default_collate([rows[index] for index in range(len(rows))])


def loader_for(rows: Any, batch_size: int, *, shuffle: bool) -> DataLoader[Any]:
    shuffle = shuffle and not isinstance(rows, IterableDataset) and len(rows) > 0
    return DataLoader(_gathering(rows), batch_size, shuffle=shuffle, collate_fn=_collate)


def rows_of(loader: DataLoader[Any]) -> Any:
    """A loader's data set, without the rows that its sampler leaves to other clients."""
    rows, batches = loader.dataset, loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    sampler = loader.sampler if sampler is None else sampler
    if isinstance(rows, IterableDataset) or (
        type(sampler) in (SequentialSampler, RandomSampler)
        and length_of(sampler.data_source) == length_of(rows)  # type: ignore[union-attr]
    ):
        return rows
    drawn = sorted(drawn_rows(loader))
    if type(rows) is TensorDataset:
        return TensorDataset(*(tensor[drawn] for tensor in rows.tensors))
    return rows.select(drawn) if hasattr(rows, "select") else Subset(rows, drawn)


def _gathering(rows: Any) -> Any:
    """A subclass may transform its examples, so only the exact classes qualify."""
    if type(rows) is Subset:
        twin: Any = Subset(rows, ())
        vars(twin).update(vars(rows), dataset=_gathering(rows.dataset))
    elif type(rows) is TensorDataset and all(t.is_cpu and is_plain(t) for t in rows.tensors):
        vars(twin := _GatheringDataset()).update(vars(rows))
    else:
        return rows
    return twin


class _GatheringDataset(TensorDataset):
    def __getitems__(self, indices: list[int]) -> "_ChosenRows":
        return _ChosenRows(self, indices)


class _ChosenRows(Sequence[Any]):
    """To any collate function but ours, it is the usual list of examples."""

    def __init__(self, data: TensorDataset, indices: list[int]) -> None:
        self.data, self.indices = data, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: Any) -> Any:
        return [*self][place] if isinstance(place, slice) else self.data[self.indices[place]]


def _collate(batch: Any) -> Any:
    if not isinstance(batch, _ChosenRows) or min(batch.indices) < 0:
        return default_collate(batch)
    chosen: Tensor = torch.tensor(batch.indices, dtype=torch.int64, device="cpu")
    return [tensor.index_select(0, chosen) for tensor in batch.data.tensors]
