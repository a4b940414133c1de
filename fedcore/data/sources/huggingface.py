"""HuggingFace data sets: from the hub, from a folder, or already in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedcore.data.sources.part import Part
from fedcore.data.tables.formats import arrow_columns
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, MissingExtra


def open_dataset(name: str) -> Any:
    """`name` is a folder or a name on the hub, with ":CONFIGURATION" after it if it needs one."""
    try:
        import datasets
    except ImportError:
        raise MissingExtra.of(f"Reading hf:{name}", "hf") from None
    try:
        if any((Path(name) / file).exists() for file in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(*([name] if Path(name).exists() else name.rsplit(":", 1)))
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InvalidInput(f"hf:{name} cannot be loaded: {error}") from error


def is_dataset(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")


def read_dataset(name: str, dataset: Any, options: TableOptions) -> list[Part]:
    if not isinstance(dataset, Mapping):
        return [_read_split(name, name, dataset, options)]
    if "train" not in dataset:
        raise InvalidInput(f"{name} has no 'train' split, only {listed(map(repr, dataset))}.")
    parts = [_read_split(name, f"{name} (train)", dataset["train"], options)]
    for split in ("test", "validation"):
        if split in dataset:
            part = _read_split(name, f"{name} ({split})", dataset[split], options)
            labels = [c for c in part.table.columns.values() if c.name == part.label]
            # Benchmarks often withhold their test labels.
            if not labels or labels[0].keys.filled.any():
                return [*parts, replace(part, is_test=True)]
    return parts


def _read_split(name: str, source: str, split: Any, options: TableOptions) -> Part:
    from datasets import ClassLabel, Dataset, Value

    if not isinstance(split, Dataset):
        raise InvalidInput(f"{source} is streamed. Load it with streaming=False.")
    features = split.features
    plain = [key for key, kind in features.items() if isinstance(kind, ClassLabel | Value)]
    columns = arrow_columns(split.select_columns(plain).with_format("arrow")[:])
    classes = {key: kind.names for key, kind in features.items() if isinstance(kind, ClassLabel)}
    for key, names in classes.items():
        numbers = columns[key].fill_null(-1).to_pylist()
        columns[key] = [names[number] if number >= 0 else None for number in numbers]
    label = "label" if "label" in columns else next(iter(classes)) if len(classes) == 1 else None
    arrays = [key for key in features if key not in plain]
    if len(arrays) > 1:
        raise InvalidInput(
            f"{source} has several columns of images or lists: {listed(map(repr, arrays))}. "
            "Choose one with select_columns, in a function that returns the data set."
        )
    x = _stack(split, arrays[0], source) if arrays else None
    order = tuple(classes[label]) if label in classes else None
    return Part(name, Table.of_values(source, columns, options), x, label=label, classes=order)


def _stack(split: Any, column: str, source: str) -> Any:
    rows = split.select_columns([column]).with_format(None)
    try:
        x = np.stack([np.asarray(row[column]) for row in rows])
    except (ValueError, ImportError) as error:
        raise InvalidInput(f"{source}: {column!r} is not arrays of one size ({error}).") from None
    if x.dtype.kind not in "biuf":
        raise InvalidInput(f"{source}: {column!r} holds neither images nor lists of numbers.")
    return x
