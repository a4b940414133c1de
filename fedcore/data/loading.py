"""`load`, which takes a source through every step to clients, a test set and preprocessing."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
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
from fedcore.data.sources.part import Part
from fedcore.data.splitting import deal, default_partition, find_groups, find_sites, hold_out
from fedcore.data.tables.column import sample_rows
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import ClassMap, Task, fit_quantities
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.settings.checks import plain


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
    """Read a data set, hold out a test set, and split the rest among clients.

    ```python
    from fedcore.data import Dirichlet, load

    data = load(clients=20, partition=Dirichlet(alpha=0.5), seed=1)
    x, y = data.clients["client-00"].train.tensors
    ```

    The source is a path, a list of paths, a pattern such as `sites/*.csv`, or a folder, which
    stands for the data files nearest to its top, up to three levels down. Files may be gzipped,
    except NPZ, HDF5 and images. Nothing is unpickled. These are read:

    - **Tables**: delimited text, Parquet, workbooks, and flat records in `.json` or `.jsonl`. See
      [`TableOptions`][fedcore.data.TableOptions].
    - **Image folders** with a folder for each class, of PNG, JPEG, BMP, GIF, TIFF, WebP or PPM
      files. They are turned upright by their EXIF tag, and stay grey if all are grey; otherwise
      they become RGB, without transparency. Grey images of 16 bits keep their depth, and cannot be
      mixed with others.
    - **IDX files** named as MNIST's or EMNIST's are, also in torchvision's `MNIST/raw`.
    - **NPZ and HDF5** with the arrays `x` and `y`, or `images`, `features` or `data` beside
      `labels` or `target`. Names such as `x_train` and `test_labels` mark the splits. An HDF5 file
      may have a group for each client, at any depth, as TensorFlow Federated's do.
    - **LEAF's** `data` folder or JSON files, with a client for each user. FEMNIST becomes images,
      Shakespeare int64 code points for a model with an embedding, and Sent140 free text. CelebA and
      Reddit are refused.
    - **`"hf:NAME"`, `"hf:NAME:CONFIG"` or `"hf:FOLDER"`**: a HuggingFace data set with plain
      columns, or with one column of images or lists. A name is fetched from the hub. The test set
      is its split `test`, or `validation` if that has no labels.
    - **A function**, or `"module:function"`, that returns `(x, y)`, a `Dataset` of such pairs, a
      DataFrame, a list of dicts, a HuggingFace data set, `{"train": ..., "test": ...}`, or a dict
      of any of these by client.

    Images, workbooks and HDF5 need the `tables` extra, and HuggingFace the `hf` extra.

    Images get their channels first and values from 0 to 1: bytes are divided by 255, and other
    values by their range. Rows of numbers are normalized column by column, with the mean in place
    of NaN. A function's arrays stay as they are, except images of bytes, and its signed integers
    stay int64, as token numbers must.

    Wherever an argument takes a column, give its name or its number from 1.

    Args:
        source: The data. The default is the 1,797 handwritten digits of 8 x 8 pixels that E.
            Alpaydin and C. Kaynak (1998) made and labelled for the UCI repository.
        label: The column to predict, which a table needs, or the array that holds the labels. A row
            without a label is left out, and `NA` counts as none. A list of columns gives the model
            an output for each. They must all have two classes, of which the later in sorted order
            becomes 1, or all be numbers. In arrays, a `y` with rows of floats, or of 0 and 1 that
            are not one-hot, is read in the same way.
        clients: How many clients to make. The default is one for each file, or 10 from a single
            file. With another number, the files are pooled and split again.
        partition: Which client gets which rows. The default is `ByFile()` if each file is a client,
            and otherwise `IID()`.
        seed: Decides the test rows and the partition.
        test: A source of test rows. By default, files and folders with the word `test` or `testing`
            in their name are the test set. Those with `val`, `valid` or `validation` are the test
            set if there is no other, and are otherwise left out. The word counts if it is the whole
            name, if the rest names a client, or if another path says `train`. So `north.csv` and
            `test_lab.csv` are two clients. A test table without the label is left out too.
        test_fraction: The share of rows to hold out if there is no test set. It is the same share
            of each class at each site, and never all of a site's rows.
        group: A column, such as a patient's number, whose rows stay together. Groups are then held
            out and split in place of rows, each with the site and class of its first row. A value
            that occurs in several files is one group, and a row without one is an error. Where
            files or a column name the clients, rows stay at their own site. The column is not an
            input.
        task: `"classification"` or `"regression"`. By default these labels are classes: text,
            unless it differs in most rows, which is refused; up to 20 whole numbers, each in two
            rows on average; whole numbers from 0 or 1 with no gap, each in five rows on average;
            and up to 20 codes such as `250.1` and `250.10`. Other numbers are a regression.
        classes: Names, merges and orders the classes, as in `{"healthy": [0], "ill": [1, 2]}`. It
            applies to each label column. The default is the label's values, sorted.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        numeric: Columns to read as numbers, even if they look like identifiers.
        normalize: How numbers are scaled: `"zscore"`, `"minmax"`, `"cdf"` or `"none"`. The scales
            are fitted to the training rows alone.
        image_size: One number, or height and width, to resize a folder's images to. By default,
            images of several sizes are stretched to the median size, at most 128 pixels a side.
        table: How to read tables, where a file leaves that open.
        preprocessing: That of an earlier call, to apply instead of fitting a new one. `label`,
            `classes` and `ignore` then say how this source maps onto it, and the notes count the
            values that do not fit.

    Raises:
        InvalidInput: The data cannot be read, can be read in two ways, or is past a limit. The
            message names the place and the fix.

    Warns:
        FedcoreWarning: With the code `label-leak`, `label-overlap`, `group-overlap` or
            `test-overlap`, if the scores would mislead. The message is also among the notes, and
            the data is not changed.
    """
    classes = plain(classes)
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
        if test_fraction and not is_test.any():
            few = "rows" if group is None else f"values of {group!r}"
            notes.append(f"There is no test set, as there are too few {few} to hold any out.")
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

    if isinstance(preprocessing.inputs, Columns):
        rows = np.flatnonzero(~is_test)[sample_rows(int((~is_test).sum()))]
        features, classification = preprocessing.inputs.features, bool(target.names)
        leak = diagnostics.leaks(features, encode(rows), y[rows], classification=classification)
        _warn("label-leak", leak, notes)
    _warn("label-overlap", sites_apart(examples, target, y, sites.share(~is_test)), notes)
    _warn("test-overlap", _tested_on_training(examples.parts), notes)
    if groups is not None:
        _warn("group-overlap", diagnostics.split_groups(groups, is_test, group), notes)
    return FederatedData(
        clients={name: ClientData(train=dataset(rows)) for name, rows in shares.items()},
        test=dataset(np.flatnonzero(is_test)) if is_test.any() else None,
        client_tests={name: dataset(rows) for name, rows in site_tests.items() if name in shares},
        preprocessing=preprocessing,
        examples=len(y),
        label_counts=counts,
        notes=tuple(notes),
    )


def _tested_on_training(parts: Sequence[Part]) -> str | None:
    rows: dict[bool, set[tuple[Path, int]]] = {False: set(), True: set()}
    for part in parts:
        if part.x is None and (path := Path(part.table.origin.source)).is_file():
            rows[part.is_test].add((path.resolve(), len(part.table)))
    for path, _ in sorted(rows[False] & rows[True]):
        return (
            f"{path.name} is both trained on and tested on, so the test scores are too good. "
            "Leave it out of the training files."
        )
    return None


def _warn(code: str, message: str | None, notes: list[str]) -> None:
    """Add a note that matters enough to be a warning too, since a caller may not read the notes."""
    if message is not None:
        notes.append(message)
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
