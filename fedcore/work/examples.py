"""How many examples a client's result stands for: the rows of one pass over its data."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from fedcore.errors import InvalidUpdate
from fedcore.metrics import as_number
from fedcore.work.data_forms import TARGET_KEYS, counted_column, holds_batches, is_array, is_batch
from fedcore.work.notices import notice


def length_of(data: Any) -> int | None:
    """Return the rows of one pass over the data, or None if that cannot be told without reading it
    or drawing a random number.
    """
    if isinstance(data, DataLoader):
        batches = data.batch_sampler
        if isinstance(data.dataset, IterableDataset):
            count = length_of(data.dataset)
        else:
            count = length_of(batches.sampler) if type(batches) is BatchSampler else None
        if count is None or not isinstance(batches, BatchSampler):
            return None
        return count - count % batches.batch_size if batches.drop_last else count
    if (column := counted_column(data)) is not None:
        data = column
    try:
        if is_array(data):  # A sparse matrix has no `len`.
            return int(data.shape[0])
        return len(data) if isinstance(data, Sized) else None
    except Exception:  # A data set may refuse in any way.
        return None


def drawn_rows(loader: DataLoader[Any]) -> list[Any]:
    """The indices of one pass. Of a sampler without end, those that it was seen to draw."""
    batches = loader.batch_sampler
    source: Any = loader.sampler if batches is None else batches
    source = source.sampler if type(source) is BatchSampler else source
    nested = (each if isinstance(each, list) else [each] for each in map(_as_python, source))
    if length_of(source) is not None:
        return list(chain.from_iterable(nested))
    limit = 4 * (length_of(loader.dataset) or 1 << 18)
    drawn = list(islice(chain.from_iterable(nested), limit))
    return drawn if len(drawn) < limit else list(dict.fromkeys(drawn))


def rows_in(batch: Any) -> int:
    """Return the rows of a batch. It counts the targets, since a sequence's inputs may have time as
    their first axis.
    """
    if isinstance(batch, Mapping):
        batch = [batch[key] for key in TARGET_KEYS if key in batch] or [*batch.values()][::-1]
    if isinstance(batch, tuple | list):
        fields = [each for each in batch if is_array(each) or isinstance(each, Mapping | list)]
        if fields:
            return rows_in(fields[-1])
        return max(len(batch), 1) if isinstance(batch, list) else 1
    return int(batch.shape[0]) if is_array(batch) and batch.ndim else 1


class RowCounter:
    """Counts the rows of any data. Give `data` to the code that reads it, and then ask for
    `rows`.
    """

    def __init__(self, data: Any, *, batches: bool | None) -> None:
        """`batches` says that what is neither a loader nor a data set holds ready batches. None
        leaves that to the look of its items."""
        self._unsure = batches is None and not isinstance(data, DataLoader)
        if batches is None and isinstance(data, list | tuple | deque):
            batches = bool(data) and is_batch(data[0])
        elif batches is None:
            batches = not hasattr(data, "__getitem__")
        self.data = self._given = data
        self._batches = isinstance(data, DataLoader) or (batches and not isinstance(data, Dataset))
        self._passes: list[int] = []
        if isinstance(data, DataLoader):
            streamed = isinstance(data.dataset, IterableDataset)
            indexed = data.batch_sampler is not None and not streamed
            self._watched = not indexed and length_of(data) is None
        else:
            whole = isinstance(data, list | tuple | deque | Mapping | range) or is_array(data)
            unknown = self._batches or length_of(data) is None
            self._watched = unknown and not whole and isinstance(data, Iterable)
        if self._watched and hasattr(data, "__dict__") and not isinstance(data, Iterator):
            # An object of a subclass with the very same attributes, so the user's is left alone.
            kind: type = type(data)
            self.data = object.__new__(_watched_class(kind))
            object.__setattr__(self.data, "__dict__", vars(data))
            object.__setattr__(self.data, "_counter", self)
        elif self._watched and isinstance(data, Iterator) and not isinstance(data, Dataset):
            self.data = self._counting(data)

    def rows(self) -> int | None:
        data = self._given
        self.data = None  # It refers back to this object.
        if self._passes:
            count: int | None = max(self._passes)
        elif isinstance(data, DataLoader) and not self._watched:
            count = length_of(data)
            count = len(drawn_rows(data)) if count is None else count
        elif self._batches and holds_batches(data):
            count = sum(map(rows_in, data))
        else:
            count = length_of(data.dataset if isinstance(data, DataLoader) else data)
        if count == 0 and (self._passes or isinstance(data, DataLoader)):
            notice(
                "no-rows",
                "A client's data gave no rows. A generator runs dry after one pass: give a list, "
                "or a class whose __iter__ starts anew. With drop_last=True, a client needs at "
                "least one whole batch.",
            )
        return count

    def _counting(self, items: Iterator[Any]) -> Iterator[Any]:
        self._passes.append(0)
        place = len(self._passes) - 1
        for item in items:
            batch = is_batch(item) if self._unsure else self._batches
            self._passes[place] += rows_in(item) if batch else 1
            yield item


@cache
def _watched_class(kind: type) -> Any:
    def counted(self: Any) -> Iterator[Any]:
        counter: RowCounter = self._counter
        return counter._counting(iter(counter._given))

    def as_given(self: Any, protocol: int) -> Any:
        return self._counter._given.__reduce_ex__(protocol)

    members = {"__iter__": counted, "__reduce_ex__": as_given, "__slots__": ("_counter",)}
    return type(kind)(kind.__name__, (kind,), members)


def _as_python(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, Tensor | np.ndarray | np.generic) else indices


def count_examples(reported: Any, data: Any, limit: int) -> int:
    """The count that was reported, or else the rows of the data."""
    if reported is None and (reported := RowCounter(data, batches=False).rows()) is None:
        raise ValueError("The data has no length. Return examples=N in the result to weigh it.")
    return checked_count(reported, limit)


def checked_count(examples: Any, limit: int) -> int:
    """Return a reported count of examples as an int, or raise `InvalidUpdate` unless it is a whole
    number from 0 to `limit`.
    """
    if type(examples) is int and 0 <= examples <= limit:
        return examples
    count = as_number(examples)
    if count is None or not count.is_integer():
        raise InvalidUpdate(f"the example count {examples!r:.50} is not a whole number")
    if count < 0:
        raise InvalidUpdate(f"the example count {count:.0f} is negative")
    if count > limit:
        raise InvalidUpdate(f"the example count {count:.0f} is above max_examples={limit}")
    return int(count)
