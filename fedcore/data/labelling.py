"""The labels of all examples: their kind, their tensor, and how they are spread."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data import diagnostics
from fedcore.data.examples import Examples
from fedcore.data.partition import Rows
from fedcore.data.tables.cells import name_key
from fedcore.data.targets import (
    Classes,
    ClassMap,
    LabelColumns,
    Target,
    Task,
    fit_classes,
    infer_task,
)
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput

_TENTHS = 10


def find_classes(
    examples: Examples, task: Task | None, classes: ClassMap | None, notes: list[str]
) -> Classes | LabelColumns | None:
    """The label's classes, or None for regression."""
    own = [p for p in examples.parts if (name_key(str(p.label)),) == examples.label_keys]
    stated = dict.fromkeys(part.classes for part in own)
    if classes is None and task != "regression" and stated and None not in stated:
        task = "classification"
        classes = {name: [name] for names in stated for name in names or ()} or None
    if classes is None and (task or infer_task(examples.labels)) == "regression":
        return None
    return fit_classes(examples.labels, classes, notes)


def encoded_labels(target: Target, examples: Examples) -> NDArray[Any]:
    expected = len(target.columns) if isinstance(target, LabelColumns) else 1
    if len(labels := examples.labels) != expected:
        raise InvalidInput(
            f"The preprocessing is for {counted(expected, 'label column')}, and this source has "
            f"{len(labels)}. Give the labels that it was fitted to."
        )
    return np.concatenate([target.encode(*columns) for columns in zip(*labels, strict=True)])


def strata_of(y: NDArray[Any], target: Target) -> Rows:
    """What splits go by: the class, the set of labels, or the tenth of the first quantity."""
    if isinstance(target, Classes):
        return y
    if not target.names:
        return np.searchsorted(np.quantile(y[:, 0], np.arange(1, _TENTHS) / _TENTHS), y[:, 0])
    bits = np.packbits(y > 0, axis=1)
    return np.unique(bits.view(f"V{bits.shape[1]}")[:, 0], return_inverse=True)[1]


def label_counts(y: NDArray[Any], strata: Rows, target: Target) -> tuple[int, ...]:
    if isinstance(target, LabelColumns) and target.names:
        return tuple(np.count_nonzero(y, axis=0).tolist())
    return tuple(np.bincount(strata, minlength=len(target.names) or _TENTHS).tolist())


def sites_apart(
    examples: Examples, target: Target, y: NDArray[Any], sites: Mapping[str, Rows]
) -> str | None:
    if len(sites) < 2:
        return None
    if isinstance(target, Classes):
        return diagnostics.apart_classes(
            {name: y[rows] for name, rows in sites.items()}, target.names
        )
    for columns in () if target.names else examples.labels:
        values = np.concatenate([column.numbers for column in columns])
        by_site = {name: values[rows] for name, rows in sites.items()}
        if message := diagnostics.apart_quantities(by_site, columns[0].name):
            return message
    return None


def describe_label(
    examples: Examples, target: Target, counts: Mapping[str, Sequence[int]]
) -> Iterator[str]:
    names = listed(repr(columns[0].name) for columns in examples.labels)
    if not target.names:
        are = (
            f"s {names} are quantities"
            if isinstance(target, LabelColumns)
            else f" {names} is a quantity"
        )
        yield f"The label{are}, so this is regression; see `task`."
        return
    if isinstance(target, LabelColumns):
        ones = (
            f"{c!r} is {t.names[1]}" for c, t in zip(target.columns, target.targets, strict=True)
        )
        yield f"Each label column has an output of its own, for whether {listed(ones)}."
    elif not examples.arrays or examples.parts[0].from_images:
        yield f"The label {names} has the classes {listed(target.names)}."
    if lacking := [client for client, found in counts.items() if not all(found)]:
        yield f"Clients that lack some of the classes: {listed(lacking)}."
