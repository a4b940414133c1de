"""Telling apart the forms in which a client's data is given, and making a data set of columns."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fedcore.errors import InvalidInput

TARGET_KEYS = ("labels", "label", "target", "y")
_MOST_PARTS = 4
"""So few items may be the parts of a data set, as `train_test_split` returns them."""


def is_array(value: Any) -> bool:
    """Whether it is an array of any library, or a table."""
    return hasattr(value, "shape") and hasattr(value, "ndim") and not isinstance(value, Dataset)


def is_pair(data: Any) -> bool:
    """Whether the data is `(X, y)`: two arrays with as many rows, and of different shapes."""
    if not isinstance(data, tuple | list) or len(data) != 2 or not all(map(is_array, data)):
        return False
    x, y = (tuple(each.shape) for each in data)
    return x[:1] == y[:1] and x != y


def holds_columns(data: Any) -> bool:
    """Whether its items are columns rather than rows, as in `(X, y)`, `(texts, labels)` or a dict
    of those.
    """
    return counted_column(data) is not None


def counted_column(data: Any) -> Any:
    """The column whose length is the data's rows, or None if the data's items are no columns."""
    if isinstance(data, Mapping):
        parts = [*(data[key] for key in TARGET_KEYS if key in data), *data.values()]
    elif isinstance(data, tuple | list) and len(data) <= _MOST_PARTS:
        parts = list(data)
    else:
        return data[0] if isinstance(data, tuple) and is_array(data[0]) else None
    # A list holds examples or batches, unless its items are nested to different depths.
    if isinstance(data, list) and not is_pair(data) and len(set(map(_depth, data))) < 2:
        return None
    if arrays := [each for each in parts if is_array(each) and each.ndim]:
        return arrays[0]
    # A short tuple is an example, and a `DataLoader`'s batches are lists.
    listed = all(
        isinstance(each, list) or (isinstance(each, tuple) and len(each) > _MOST_PARTS)
        for each in parts
    )
    if parts and listed and not all(map(is_batch, parts)):
        return parts[0] if len(set(map(len, parts))) == 1 else None
    return None


def _depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return int(value.ndim) if is_array(value) else 0


def is_record(data: Any) -> bool:
    """Whether it is a few parts, such as two paths or a dict of loaders, whose number is no count
    of rows.
    """
    if (
        not isinstance(data, tuple | dict)
        or not 0 < len(data) <= _MOST_PARTS
        or holds_columns(data)
    ):
        return False
    return isinstance(data, dict) or not isinstance(data[0], tuple | list | Mapping)


def as_dataset(data: Any) -> Any:
    """Return `(X, y)`, or a longer tuple of columns, as a data set, and other data as it is."""
    if not is_pair(data) and (not isinstance(data, tuple) or holds_batches(data)):
        return data
    return _joined(data)


def as_rows(data: Any) -> Any:
    """Like `as_dataset`, for code that takes no ready batches, so that any tuple of arrays holds
    columns.
    """
    arrays = isinstance(data, tuple) and data and all(map(is_array, data))
    return _joined(data) if arrays or is_pair(data) else data


def _joined(columns: Iterable[Any]) -> TensorDataset:
    tensors = list(map(as_tensor, columns))
    if len(set(lengths := [len(each) for each in tensors])) > 1:
        raise InvalidInput(
            f"The arrays of a tuple such as (X, y) need as many rows each, not {lengths[:5]}. "
            "Give other examples or batches as a list."
        )
    return TensorDataset(*tensors)


def as_tensor(column: Any) -> Tensor:
    """Return the `X` or the `y` of a pair as a tensor, which shares its memory if it can."""
    if isinstance(column, Tensor):
        return column
    # A model takes columns by position, and two clients' tables may have them in another order.
    if hasattr(column, "columns"):
        raise InvalidInput(
            "A torch model cannot read a DataFrame. Give each client (X, y) as arrays with the "
            'same columns, such as frame[columns].to_numpy("float32"), or use fedcore.data.load.'
        )
    if isinstance(column, list) or (array := np.asarray(column)).dtype.kind not in "biufc":
        raise InvalidInput(
            f"(X, y) needs dense arrays of numbers, and this {type(column).__name__} is not one. "
            "Number the classes from 0, and convert it to a tensor, or give a Dataset."
        )
    return torch.as_tensor(array.copy() if min(array.strides, default=0) < 0 else array)


def is_batch(item: Any) -> bool:
    """Whether it has inputs of two or more axes, beside as many targets."""
    fields = list(item.values()) if isinstance(item, Mapping) else item
    if not isinstance(fields, list | tuple) or not all(map(is_array, fields)):
        return False
    sizes = {tuple(each.shape[:1]) for each in fields}
    return len(sizes) == 1 and any(each.ndim > 1 for each in fields)


def holds_batches(data: Any) -> bool:
    """Whether it may be a sequence of ready batches. A tuple may hold columns instead, but its
    arrays are batches if they are of one kind, as `split` gives them.
    """
    if isinstance(data, tuple) and holds_columns(data):
        kinds = {(each.ndim, getattr(each, "dtype", None)) for each in data if is_array(each)}
        return all(map(is_array, data)) and len(kinds) == 1 and not is_pair(data)
    return isinstance(data, list | tuple | deque)
