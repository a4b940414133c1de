"""The front door: from a source to clients, a test set and fitted preprocessing."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data.examples import Examples
from fedcore.data.federated import FederatedData
from fedcore.data.fitting import encoder, fit_inputs
from fedcore.data.inputs import Columns
from fedcore.data.normalizers import Normalization
from fedcore.data.partition import ByColumn, ByFile, Partitioner, Rows
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.misfits import MatchedTable
from fedcore.data.sources.idx import read_digits
from fedcore.data.sources.opening import Source, read_source, read_test_source
from fedcore.data.splitting import deal, default_partition, find_sites, hold_out
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import Classes, ClassMap, Task, fit_classes, fit_quantity, infer_task
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_TENTHS = 10


def load(
    source: Source = (),
    *,
    label: str | int | None = None,
    clients: int | None = None,
    partition: Partitioner | None = None,
    seed: int = 0,
    test: Source = (),
    test_fraction: float = 0.2,
    task: Task | None = None,
    classes: ClassMap | None = None,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    normalize: Normalization = "zscore",
    table: TableOptions | None = None,
    preprocessing: Preprocessing | None = None,
) -> FederatedData:
    """Read `source` and share it out among clients. With no source, read the embedded digits.

    A source is a folder of IDX files; tables, NPZ or HDF5 files; "hf:NAME"; or a function, also
    as "module:function". Several files are one client each, and a single one is dealt to 10,
    unless `clients` or `partition` say otherwise. `test_fraction` of the rows is held out, unless
    the source has a test set or `test` names one. Columns go by name, or by number from 1.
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
    examples = _read(source, test, label, task, table, preprocessing, notes)
    partition = partition or default_partition(examples, clients, notes)
    sites = find_sites(examples, partition, notes)

    target = preprocessing.target if preprocessing else _classes(examples, task, classes, notes)
    is_test = examples.by_row([part.is_test for part in examples.parts])
    y: NDArray[Any] = np.zeros(len(is_test))
    if isinstance(target, Classes):
        y = _encoded(target, examples)
    if not is_test.any():
        is_test = hold_out(sites, y, test_fraction, seed)
    training = examples.by_part(~is_test)
    target = target or fit_quantity(examples.labels, training)
    if not isinstance(target, Classes):
        y = _encoded(target, examples)
    strata: Rows = y if isinstance(target, Classes) else _tenths(y[:, 0])
    shares = deal(partition, sites, strata, ~is_test, clients, seed)

    if preprocessing is None:
        unused = [partition.column] if isinstance(partition, ByColumn) else []
        inputs = fit_inputs(
            examples,
            training,
            ignore=examples.keys(ignore, "ignore") | examples.keys(unused, "partition"),
            categorical=examples.keys(categorical, "categorical"),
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
    bins = len(preprocessing.labels) or _TENTHS
    counts = {n: tuple(np.bincount(strata[r], minlength=bins).tolist()) for n, r in shares.items()}
    notes += _describe_label(examples, preprocessing.labels, counts if natural else {})
    return FederatedData(
        clients={name: ClientData(train=dataset(rows)) for name, rows in shares.items()},
        test=dataset(np.flatnonzero(is_test)) if is_test.any() else None,
        client_tests={name: dataset(rows) for name, rows in site_tests.items() if name in shares},
        preprocessing=preprocessing,
        examples=len(y),
        label_counts=counts,
        notes=tuple(notes),
    )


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


def _read(
    source: Source,
    test: Source,
    label: str | int | None,
    task: Task | None,
    options: TableOptions | None,
    fitted: Preprocessing | None,
    notes: list[str],
) -> Examples:
    known = fitted.inputs if fitted and isinstance(fitted.inputs, Columns) else None
    label = known.label if known else label
    options = options or (known.options if known else TableOptions())
    name = label if isinstance(label, str) else None
    parts = read_digits() if source in ((), []) else read_source(source, name, options, notes)
    if test not in ((), []):
        parts = [part for part in parts if not part.is_test]
        parts += read_test_source(test, name, options, notes)
    if known:
        matches = [MatchedTable.of(known, part.table) for part in parts]
        notes += [misfit for each in matches for misfit in each.misfits]
        parts = [replace(part, table=m.table) for part, m in zip(parts, matches, strict=True)]
    return Examples.gather(parts, label, task, notes)


def _classes(
    examples: Examples, task: Task | None, classes: ClassMap | None, notes: list[str]
) -> Classes | None:
    """The label's classes, or None for regression."""
    stated = [p.classes for p in examples.parts if name_key(p.label or "") == examples.label]
    if classes is None and task != "regression" and stated and all(stated):
        classes = {name: [name] for names in stated for name in names or ()}
    if classes is None and (task or infer_task(examples.labels)) == "regression":
        return None
    return fit_classes(examples.labels, classes, notes)


def _encoded(target: Any, examples: Examples) -> NDArray[Any]:
    return np.concatenate([target.encode(column) for column in examples.labels])


def _tenths(values: NDArray[Any]) -> Rows:
    return np.searchsorted(np.quantile(values, np.arange(1, _TENTHS) / _TENTHS), values)


def _describe_label(
    examples: Examples, labels: Sequence[str], counts: Mapping[str, Sequence[int]]
) -> list[str]:
    name = examples.labels[0].name
    if not labels:
        return [f"The label {name!r} is a quantity, so this is regression; see `task`."]
    notes = [] if examples.arrays else [f"The label {name!r} has the classes {listed(labels)}."]
    if lacking := [client for client, found in counts.items() if not all(found)]:
        notes.append(f"Clients that lack some of the classes: {listed(lacking)}.")
    return notes
