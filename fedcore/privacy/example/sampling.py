"""A turn's batches: each row is in each batch by its own secret coin."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from msgspec import Struct
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from fedcore.errors import InvalidTask
from fedcore.ports.batching import Batching, DeclaresBatching
from fedcore.ports.stage import Workload
from fedcore.privacy.primitives import Keystream
from fedcore.privacy.randomness import coin_flips
from fedcore.work.data_forms import as_rows
from fedcore.work.examples import length_of


class Sampling(Struct, frozen=True, kw_only=True):
    """How one client's turn goes through its rows. As in Opacus, a pass has as many batches as
    a plain loader's, and one over that number is the rate."""

    rows: Any
    collate: Callable[[list[Any]], Any] | None
    batch_size: int
    rate: float
    steps: int
    steps_a_pass: int

    @classmethod
    def of(cls, workload: Workload, epochs: int | None, steps: int | None) -> Self:
        """`epochs` and `steps` describe a task that does not declare its own."""
        task, rows = workload.task, workload.data.train
        if declares := isinstance(task, DeclaresBatching):
            given = task.batching(workload.config)
        else:
            given = Batching(batch_size=workload.data.batch_size, epochs=epochs or 1, steps=steps)
        size, collate = given.batch_size, given.collate
        if isinstance(rows, DataLoader):
            size, collate, rows = rows.batch_size or 0, rows.collate_fn, _rows_of(rows)
        else:
            rows = as_rows(rows)
        # To a loop of the user's, a list may as well be one of ready batches.
        indexed = isinstance(rows, Dataset) or (declares and hasattr(rows, "__getitem__"))
        count = length_of(rows)
        if count is None or not indexed or isinstance(rows, IterableDataset | Mapping | tuple):
            raise InvalidTask(
                f"ExampleDP picks rows by their index, which a {type(rows).__name__} does not "
                "allow. Give the client a torch Dataset with a length, or a DataLoader of one."
            )
        batches = math.ceil(count / size)
        return cls(
            rows=rows,
            collate=collate,
            # It divides the noised sum, whose scale would show a small client's exact count.
            batch_size=min(size, 1 << max(count - 1, 0).bit_length()),
            rate=1 / max(batches, 1),
            steps=batches and (given.steps or given.epochs * batches),
            steps_a_pass=batches and (given.steps or batches),
        )


def _rows_of(loader: DataLoader[Any]) -> Any:
    rows, sampler = loader.dataset, loader.sampler
    if isinstance(rows, IterableDataset):
        return rows
    if loader.batch_size is not None:
        if type(sampler) is SubsetRandomSampler:
            return Subset(rows, sorted(set(map(int, sampler.indices))))
        if type(sampler) in (RandomSampler, SequentialSampler):
            return Subset(rows, range(len(sampler.data_source)))  # type: ignore[attr-defined]
    raise InvalidTask(
        "ExampleDP gives each row the same chance to be in a batch, so it cannot follow this "
        "loader's sampler or ready batches. Give the client a plain DataLoader, or its Dataset."
    )


class PoissonLoader(DataLoader[Any]):
    """What the trainer gets in place of its data."""

    def __init__(self, sampling: Sampling, coins: Keystream) -> None:
        super().__init__(sampling.rows, sampling.batch_size, collate_fn=sampling.collate)
        self._sampling = sampling
        self._coins = coins
        self.waiting: deque[int] = deque()
        """The sizes of the batches that this pass has given and that no step has used."""

    def __len__(self) -> int:
        return self._sampling.steps_a_pass

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        rows, rate = self._sampling.rows, self._sampling.rate
        self.waiting.clear()
        for _ in range(len(self)):
            chosen = range(len(rows)) if rate == 1 else coin_flips(self._coins, len(rows), rate)
            self.waiting.append(len(chosen))
            # Few loops survive an empty batch. It holds the first row, whose gradient is dropped.
            yield self.collate_fn([rows[index] for index in chosen or [0]])
