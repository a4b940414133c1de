"""Fitting the preprocessing to the training rows, and applying it to all."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data import limits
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
    numeric: Collection[str],
    grouped: bool,
    normalize: Normalization,
    notes: list[str],
) -> Inputs:
    if examples.arrays:
        return _fit_arrays(examples, training, normalize)
    shared = shared_columns([part.table for part in examples.parts], notes)
    unused = {*examples.label_keys, *ignore}
    features = fit_features(
        {key: sites for key, sites in shared.items() if key not in unused},
        training,
        categorical=categorical,
        numeric=numeric,
        normalize=normalize,
        grouped=grouped,
        notes=notes,
    )
    if not features:
        raise InvalidInput(
            f"{examples.model.origin.source} has no column to learn from besides the label. "
            + " ".join(notes)
        )
    names = {key: column.name for key, column in examples.model.columns.items()}
    label, *more = (names[key] for key in examples.label_keys)
    options = examples.model.origin.options
    return Columns(tuple(features), tuple(names.values()), label, options, tuple(more))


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
    if as_they_are and not examples.parts[0].from_images:
        return Arrays(shape, shape, whole=examples.parts[0].prepared and dtype.kind == "i")
    images = Arrays.fit_images(sites, last=examples.parts[0].from_images)
    return replace(images, low=0.0, high=1.0) if as_they_are else images


def encoder(examples: Examples, inputs: Inputs) -> Callable[[Rows], NDArray[Any]]:
    """A function from row numbers to a new array of those rows' inputs."""
    if isinstance(inputs, Columns) == bool(examples.arrays):
        raise InvalidInput("The preprocessing was fitted to another kind of data than this.")
    if isinstance(inputs, Columns):
        tables = [part.table for part in examples.parts]
        shared = shared_columns(tables, notes=[])
        inputs.check_size(sum(map(len, tables)))
        blocks = [
            inputs.encode({key: sites[n] for key, sites in shared.items()}, len(table))
            for n, table in enumerate(tables)
        ]
        return partial(np.take, blocks[0] if len(blocks) == 1 else np.concatenate(blocks), axis=0)
    raw = as_batch(np.concatenate(examples.arrays), inputs.given, "The examples")
    limits.check_bytes(f"{len(raw):,} examples of the shape {inputs.shape}", 4 * raw.size)
    if isinstance(inputs, Vectors):
        return inputs.encode(raw).__getitem__
    # Images grow fourfold as floats, so only each client's own copy is ever made.
    return lambda rows: inputs.encode(raw[rows])
