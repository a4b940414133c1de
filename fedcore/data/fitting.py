"""Fitting the preprocessing to the training rows, and applying it to all."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.examples import Examples
from fedcore.data.inference import Masks, fit_features
from fedcore.data.inputs import Arrays, Columns, Inputs, Vectors, as_batch
from fedcore.data.normalizers import Normalization
from fedcore.data.partition import Rows
from fedcore.data.tables.matching import shared_columns
from fedcore.errors import InvalidInput


def fit_inputs(
    examples: Examples,
    training: Masks,
    *,
    ignore: Collection[str],
    categorical: Collection[str],
    normalize: Normalization,
    notes: list[str],
) -> Inputs:
    if examples.arrays:
        return _fit_arrays(examples, training, normalize)
    shared = shared_columns([part.table for part in examples.parts], notes)
    columns = {key: shared[key] for key in shared if key != examples.label and key not in ignore}
    features = fit_features(columns, training, categorical, normalize, notes)
    if not features:
        raise InvalidInput(
            f"{examples.model.origin.source} has no column to learn from besides the label. "
            + " ".join(notes)
        )
    names = {key: column.name for key, column in examples.model.columns.items()}
    options = examples.model.origin.options
    return Columns(tuple(features), tuple(names.values()), names[examples.label], options)


def _fit_arrays(examples: Examples, training: Masks, normalize: Normalization) -> Inputs:
    sites = [
        x if rows.all() else x[rows] for x, rows in zip(examples.arrays, training, strict=True)
    ]
    shape, dtype = sites[0].shape[1:], sites[0].dtype
    pixels = dtype == np.uint8 and (len(shape) > 1 or sites[0].max(initial=0) == 255)
    as_they_are = normalize == "none" or (examples.parts[0].prepared and not pixels)
    if len(shape) == 1 and not (pixels or as_they_are):
        return Vectors.fit(sites, normalize)
    for part, x in zip(examples.parts, examples.arrays, strict=True):
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            row = int(np.isfinite(x).reshape(len(x), -1).all(axis=1).argmin())
            raise InvalidInput(f"{part.table.origin.place(row)} holds NaN or infinity. Replace it.")
    if as_they_are:
        return Arrays(shape, shape, whole=examples.parts[0].prepared and dtype.kind == "i")
    return Arrays.fit_images(sites)


def encoder(examples: Examples, inputs: Inputs) -> Callable[[Rows], NDArray[Any]]:
    """A function from row numbers to a new array of those rows' inputs."""
    if isinstance(inputs, Columns) == bool(examples.arrays):
        raise InvalidInput("The preprocessing was fitted to another kind of data than this.")
    if isinstance(inputs, Columns):
        tables = [part.table for part in examples.parts]
        shared = shared_columns(tables, notes=[])
        blocks = [
            inputs.encode({key: sites[n] for key, sites in shared.items()}, len(table))
            for n, table in enumerate(tables)
        ]
        return np.concatenate(blocks).__getitem__
    raw = as_batch(np.concatenate(examples.arrays), inputs.given, "The examples")
    if isinstance(inputs, Vectors):
        return inputs.encode(raw).__getitem__
    # Images grow fourfold as floats, so only each client's own copy is ever made.
    return lambda rows: inputs.encode(raw[rows])
