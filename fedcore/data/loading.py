"""The front door: from a source to clients, a test set and fitted preprocessing."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data import diagnostics, limits
from fedcore.data.examples import Examples, as_names
from fedcore.data.federated import FederatedData
from fedcore.data.fitting import encoder, fit_inputs
from fedcore.data.inputs import Arrays, Columns
from fedcore.data.normalizers import Normalization
from fedcore.data.partition import ByColumn, ByFile, Partitioner, Rows
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.misfits import MatchedTable
from fedcore.data.sources.idx import read_digits
from fedcore.data.sources.images import ImageForm
from fedcore.data.sources.opening import Source, read_source, read_test_source
from fedcore.data.sources.splits import without_unlabelled_tests
from fedcore.data.splitting import deal, default_partition, find_groups, find_sites, hold_out
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.column import sample_rows
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import (
    Classes,
    ClassMap,
    LabelColumns,
    Target,
    Task,
    fit_classes,
    fit_quantities,
    infer_task,
)
from fedcore.data.wording import counted, listed
from fedcore.errors import FedcoreWarning, InvalidInput

_TENTHS = 10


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
    examples = _read(source, test, as_names(label), task, table, image_size, preprocessing, notes)
    partition = partition or default_partition(examples, clients, notes)
    sites = find_sites(examples, partition, notes)
    groups = None if group is None else find_groups(examples, group)

    target = preprocessing.target if preprocessing else _classes(examples, task, classes, notes)
    is_test = examples.by_row([part.is_test for part in examples.parts])
    strata: Rows = np.zeros(len(is_test), np.int64)
    if target and target.names:
        strata = _strata(y := _encoded(target, examples), target)
    if not is_test.any():
        is_test = hold_out(sites, strata, groups, test_fraction, seed)
    training = examples.by_part(~is_test)
    target = target or fit_quantities(examples.labels, training)
    if not target.names:
        strata = _strata(y := _encoded(target, examples), target)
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
    counts = {name: _label_counts(y[rows], strata[rows], target) for name, rows in shares.items()}
    notes += _describe_label(examples, target, counts if natural else {})

    found = _Findings(notes)
    if isinstance(preprocessing.inputs, Columns):
        rows = np.flatnonzero(~is_test)[sample_rows(int((~is_test).sum()))]
        features, classification = preprocessing.inputs.features, bool(target.names)
        leak = diagnostics.leaks(features, encode(rows), y[rows], classification=classification)
        found.warn("label-leak", leak)
    found.warn("label-overlap", _apart(examples, target, y, sites.share(~is_test)))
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


def _read(
    source: Source,
    test: Source,
    labels: Sequence[str | int],
    task: Task | None,
    options: TableOptions | None,
    image_size: int | tuple[int, int] | None,
    fitted: Preprocessing | None,
    notes: list[str],
) -> Examples:
    known = fitted.inputs if fitted and isinstance(fitted.inputs, Columns) else None
    labels = known.labels if known else labels
    options = options or (known.options if known else TableOptions())
    names = list(map(str, labels))
    form = ImageForm.of_size(image_size)
    if fitted and isinstance(fitted.inputs, Arrays):
        form = ImageForm.of_shape(fitted.inputs.given)
    if source in ((), []):
        parts = read_digits()
    else:
        parts = read_source(source, names, options, notes, form)
    if image_size is not None and not any(part.from_images for part in parts):
        raise InvalidInput("image_size is for a folder of images. Leave it out.")
    if test not in ((), []):
        if any(part.is_test for part in parts):
            notes.append("`test` replaces the source's own test set, which is not used.")
        parts = [part for part in parts if not part.is_test]
        if parts and parts[0].x is not None:
            form = ImageForm.of_shape(parts[0].x.shape[1:])
        parts += read_test_source(test, names, options, notes, form)
    elif not known:
        parts = without_unlabelled_tests(parts, names, notes)
    if known:
        matches = [MatchedTable.of(known, part.table) for part in parts]
        notes += [misfit for each in matches for misfit in each.misfits]
        parts = [replace(part, table=m.table) for part, m in zip(parts, matches, strict=True)]
    return Examples.gather(parts, labels, task, notes)


def _classes(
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


def _encoded(target: Target, examples: Examples) -> NDArray[Any]:
    expected = len(target.columns) if isinstance(target, LabelColumns) else 1
    if len(labels := examples.labels) != expected:
        raise InvalidInput(
            f"The preprocessing is for {counted(expected, 'label column')}, and this source has "
            f"{len(labels)}. Give the labels that it was fitted to."
        )
    return np.concatenate([target.encode(*columns) for columns in zip(*labels, strict=True)])


def _strata(y: NDArray[Any], target: Target) -> Rows:
    """What splits go by: the class, the set of labels, or the tenth of the first quantity."""
    if isinstance(target, Classes):
        return y
    if not target.names:
        return np.searchsorted(np.quantile(y[:, 0], np.arange(1, _TENTHS) / _TENTHS), y[:, 0])
    bits = np.packbits(y > 0, axis=1)
    return np.unique(bits.view(f"V{bits.shape[1]}")[:, 0], return_inverse=True)[1]


def _label_counts(y: NDArray[Any], strata: Rows, target: Target) -> tuple[int, ...]:
    if isinstance(target, LabelColumns) and target.names:
        return tuple(np.count_nonzero(y, axis=0).tolist())
    return tuple(np.bincount(strata, minlength=len(target.names) or _TENTHS).tolist())


def _apart(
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


def _describe_label(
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
