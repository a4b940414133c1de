"""Data that a Python function returns."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fedcore.clients import ClientData
from fedcore.data.sources.huggingface import is_dataset, read_dataset
from fedcore.data.sources.part import Part
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.errors import InvalidInput


def read_object(name: str, value: Any, options: TableOptions) -> list[Part]:
    if is_dataset(value):
        return read_dataset(name, value, options)
    if isinstance(value, ClientData):
        value = {"train": value.train} | ({} if value.test is None else {"test": value.test})
    if isinstance(value, Mapping):
        if len(orders := list(dict.fromkeys(_input_columns(value)))) > 1:
            raise InvalidInput(
                f"The inputs of (x, y) are matched by position, but some have the columns "
                f"{orders[0]!s:.200} and others {orders[1]!s:.200}. Give them one order, or "
                "return whole DataFrames and name the label."
            )
        if "train" in value and set(value) <= {"train", "test"}:
            return [
                replace(part, is_test=split == "test")
                for split, data in value.items()
                for part in read_object(name, data, options)
            ]
        return [
            p for client, data in value.items() for p in read_object(str(client), data, options)
        ]
    if hasattr(value, "columns"):
        return [Part(name, Table.of_frame(name, value, options))]
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        return [Part(name, Table.of_records(name, value, options))]
    try:
        x, y = (np.asarray(_untracked(side)) for side in _pair(value))
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidInput(
            f"{name} is a {type(value).__name__} that does not hold examples of one size with a "
            f"label each ({error}). Return (x, y), a Dataset of such pairs, a DataFrame, or a dict "
            "of these by client. Other data can go straight to Federation as `clients`."
        ) from error
    return [replace(Part.of_arrays(name, name, x, {"label": y}, options), prepared=True)]


def _input_columns(value: Any) -> Iterator[tuple[Any, ...]]:
    """The columns of each `(x, y)` within it whose `x` is a DataFrame."""
    if isinstance(value, Mapping | ClientData):
        for each in value.values() if isinstance(value, Mapping) else (value.train, value.test):
            yield from _input_columns(each)
    elif isinstance(value, tuple) and value and hasattr(value[0], "columns"):
        yield tuple(value[0].columns)


def _pair(value: Any) -> Any:
    if isinstance(value, DataLoader):
        value = value.dataset
    if isinstance(value, TensorDataset):
        return value.tensors
    if isinstance(value, tuple):
        return value
    if isinstance(value, Dataset) and not isinstance(value, IterableDataset):
        value = [value[index] for index in range(len(value) if isinstance(value, Sized) else 0)]
    return zip(*([np.asarray(_untracked(side)) for side in pair] for pair in value), strict=True)


def _untracked(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
