"""A user's `DataLoader` over tensors, made to gather each batch in one call.

torch indexes such a data set row by row and stacks the rows again, which takes a tenth of a small
model's step. The batches and the draws on the random generators stay exactly torch's.
"""

from collections.abc import Iterable
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from fedcore.weights import is_plain
from fedcore.work.columns import Columns, columns_of


class Gathering:
    """Within it, the plain loaders among the values are faster. They stay the same objects."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._loaders = [value for value in values if type(value) is DataLoader]

    def __enter__(self) -> None:
        for loader in self._loaders:
            object.__setattr__(loader, "__class__", _GatheringLoader)

    def __exit__(self, *failure: object) -> None:
        for loader in self._loaders:
            object.__setattr__(loader, "__class__", DataLoader)


class _GatheringLoader(DataLoader[Any]):
    def __iter__(self) -> Any:
        columns = _gatherable(self)  # Asked each time, since the trainer may change its loader.
        return super().__iter__() if columns is None else _Batches(self, columns)


class _Batches:
    def __init__(self, loader: DataLoader[Any], columns: Columns) -> None:
        self._tensors, self._rows = columns
        self._sampler = cast(BatchSampler, loader.batch_sampler)
        self._indices = iter(self._sampler)
        # torch draws a seed for a loader's workers here, even if it has none.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> list[Tensor]:
        chosen = torch.tensor(next(self._indices), dtype=torch.int64, device="cpu")
        rows = chosen if self._rows is None else self._rows[chosen]
        return [tensor.index_select(0, rows) for tensor in self._tensors]


def _gatherable(loader: DataLoader[Any]) -> Columns | None:
    batches, innermost = loader.batch_sampler, loader.dataset
    while type(innermost) is Subset:
        innermost = innermost.dataset
    if (
        loader.num_workers
        or loader.pin_memory
        or loader.collate_fn is not default_collate
        or type(batches) is not BatchSampler
        or type(batches.sampler) not in (SequentialSampler, RandomSampler)
        or isinstance(innermost, tuple)  # To a loader its items are examples, not columns.
        or (columns := columns_of(loader.dataset)) is None
    ):
        return None
    dense = all(type(t) is Tensor and t.is_cpu and is_plain(t) for t in columns[0])
    return columns if dense else None
