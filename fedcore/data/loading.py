"""The front door: from a source to clients, a test set and fitted preprocessing."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data import diagnostics, limits
from fedcore.data.examples import as_names
from fedcore.data.federated import FederatedData
from fedcore.data.fitting import encoder, fit_inputs
from fedcore.data.inputs import Columns
from fedcore.data.labelling import (
    describe_label,
    encoded_labels,
    find_classes,
    label_counts,
    sites_apart,
    strata_of,
)
from fedcore.data.normalizers import Normalization
from fedcore.data.partition import ByColumn, ByFile, Partitioner, Rows
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.reading import read_examples
from fedcore.data.schema.adapting import adapted
from fedcore.data.sources.opening import Source
from fedcore.data.splitting import deal, default_partition, find_groups, find_sites, hold_out
from fedcore.data.tables.column import sample_rows
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import ClassMap, Task, fit_quantities
from fedcore.errors import FedcoreWarning, InvalidInput


@limits.within_memory()
def load(
    source: Source = (),
    *,
    label: str | int | Sequence[str | int] | None = None,
    clients: int | None = None,
    partition: Partitioner | None = None,
    seed: int = 0,
    test: Source = (),
    test_fraction: float = 0.2,
    group: str | int | None = None,
    task: Task | None = None,
    classes: ClassMap | None = None,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    numeric: Sequence[str | int] = (),
    normalize: Normalization = "zscore",
    image_size: int | tuple[int, int] | None = None,
    table: TableOptions | None = None,
    preprocessing: Preprocessing | None = None,
) -> FederatedData:
    """Read `source` and share it out among clients. With no source, read the embedded digits.

    A source is a folder of images or IDX files; tables, NPZ, HDF5 or LEAF files; "hf:NAME"; or a
    function, also as "module:function". Several files are one client each, and a single one is
    dealt to 10, unless `clients` or `partition` say otherwise. `test_fraction` of the rows is held
    out, unless the source has a test set or `test` names one. Rows with the same value in the
    column `group` stay together. Columns go by name, or by number from 1.
    `preprocessing` from another call is applied, and nothing is fitted; `label`, `classes` and
    `ignore` then say how this source meets it, and the notes count the values that do not fit.
    """
    _check(test_fraction, task, classes, normalize, partition)
    notes: list[str] = []
    if preprocessing is not None:
        preprocessing = adapted(preprocessing, label=label, classes=classes, ignore=ignore)
        task = "classification" if preprocessing.labels else "regression"
    elif classes is not None:
        task = "classification"
    examples = read_examples(
        source, test, as_names(label), task, table, image_size, preprocessing, notes
    )
    partition = partition or default_partition(examples, clients, notes)
    sites = find_sites(examples, partition, notes)
    groups = None if group is None else find_groups(examples, group)

    target = preprocessing.target if preprocessing else find_classes(examples, task, classes, notes)
    is_test = examples.by_row([part.is_test for part in examples.parts])
    strata: Rows = np.zeros(len(is_test), np.int64)
    if target and target.names:
        strata = strata_of(y := encoded_labels(target, examples), target)
    if not is_test.any():
        is_test = hold_out(sites, strata, groups, test_fraction, seed)
    training = examples.by_part(~is_test)
    target = target or fit_quantities(examples.labels, training)
    if not target.names:
        strata = strata_of(y := encoded_labels(target, examples), target)
    shares = deal(partition, sites, strata, groups, ~is_test, clients, seed)

    if preprocessing is None:
        owner = partition.column if isinstance(partition, ByColumn) else None
        unused = {"ignore": ignore, "partition": owner, "group": group}
        inputs = fit_inputs(
            examples,
            training,
            ignore={key for role in unused for key in examples.keys(unused[role], role)},
            categorical=examples.keys(categorical, "categorical"),
            numeric=examples.keys(numeric, "numeric"),
            grouped=group is not None,
            normalize=normalize,
            notes=notes,
        )
        preprocessing = Preprocessing(inputs=inputs, target=target)
    encode = encoder(examples, preprocessing.inputs)

    def dataset(rows: Rows) -> TensorDataset:
        # Each set owns its memory: a view would drag all rows along to a worker process.
        return TensorDataset(torch.from_numpy(encode(rows)), torch.from_numpy(y[rows]))

    natural = isinstance(partition, ByColumn | ByFile)
    site_tests = sites.share(is_test) if natural else {}
    counts = {name: label_counts(y[rows], strata[rows], target) for name, rows in shares.items()}
    notes += describe_label(examples, target, counts if natural else {})

    found = _Findings(notes)
    if isinstance(preprocessing.inputs, Columns):
        rows = np.flatnonzero(~is_test)[sample_rows(int((~is_test).sum()))]
        features, classification = preprocessing.inputs.features, bool(target.names)
        leak = diagnostics.leaks(features, encode(rows), y[rows], classification=classification)
        found.warn("label-leak", leak)
    found.warn("label-overlap", sites_apart(examples, target, y, sites.share(~is_test)))
    if groups is not None:
        found.warn("group-overlap", diagnostics.split_groups(groups, is_test, group))
    return FederatedData(
        clients={name: ClientData(train=dataset(rows)) for name, rows in shares.items()},
        test=dataset(np.flatnonzero(is_test)) if is_test.any() else None,
        client_tests={name: dataset(rows) for name, rows in site_tests.items() if name in shares},
        preprocessing=preprocessing,
        examples=len(y),
        label_counts=counts,
        notes=tuple(notes),
    )


class _Findings:
    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def warn(self, code: str, message: str | None) -> None:
        """These matter too much to wait in the notes for someone to read them."""
        if message is not None:
            self._notes.append(message)
            warnings.warn(FedcoreWarning(message, code), stacklevel=4)


def _check(fraction: float, task: Any, classes: Any, normalize: Any, partition: Any) -> None:
    if not 0 <= fraction < 1:
        raise InvalidInput(f"test_fraction is {fraction}, but must be at least 0 and below 1.")
    if task not in (None, *get_args(Task)):
        raise InvalidInput(f"task is {task!r}, but must be 'classification' or 'regression'.")
    if classes is not None and (task == "regression" or not isinstance(classes, Mapping)):
        raise InvalidInput("classes is for classification, in the form {'ill': [1, 2], ...}.")
    if normalize not in get_args(Normalization):
        raise InvalidInput(f"normalize is {normalize!r}; choose from {get_args(Normalization)}.")
    if not isinstance(partition, Partitioner | None):
        raise InvalidInput(f"partition is {partition!r}, not a partitioner such as Dirichlet(0.5).")
