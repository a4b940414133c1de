"""How many examples a client's result stands for."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from fedcore.errors import InvalidUpdate
from fedcore.metrics import as_number

_PARTIAL = (SubsetRandomSampler, DistributedSampler)


def length_of(data: Any) -> int | None:
    if isinstance(data, DataLoader):
        data = data.sampler if isinstance(data.sampler, _PARTIAL) else data.dataset
    columns = list(data.values()) if isinstance(data, Mapping) else data
    if (
        isinstance(data, tuple | Mapping)
        and columns
        and isinstance(columns[0], Tensor | np.ndarray)
    ):
        data = columns[0]
    try:
        return len(data) if isinstance(data, Sized) else None
    except Exception:  # A data set may refuse in any way.
        return None


def count_examples(reported: Any, data: Any, limit: int) -> int:
    """The count that was reported, or else the length of the data."""
    if reported is None and (reported := length_of(data)) is None:
        raise ValueError("The data has no length. Return examples=N in the result to weigh it.")
    return checked_count(reported, limit)


def checked_count(examples: Any, limit: int) -> int:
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
