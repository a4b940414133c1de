"""A site's rows as a class and probabilities, whichever kind of model gives them."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from scipy import special
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedcore.analytics.analysis import ColumnReader
from fedcore.analytics.arrays import Floats
from fedcore.analytics.catalog import Value
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.trees.ensemble import TreeEnsemble, TreeLabel
from fedcore.clients import ClientData
from fedcore.data import Preprocessing
from fedcore.data.features import Category
from fedcore.data.inputs import Columns
from fedcore.data.tables.cells import as_text, value_key
from fedcore.data.targets import Classes
from fedcore.errors import InvalidInput
from fedcore.weights import weights_sha256
from fedcore.work.copying import copy_of

Scores = tuple[Floats, Floats]
"""Each row's class, NaN if it is missing; and for each class, each row's probability."""

_BATCH = 256


@runtime_checkable
class ExportedModel(Protocol):
    """As `fedcore.harness.Predictor` is."""

    preprocessing: Preprocessing
    model: nn.Module


def class_names(model: Any) -> list[str] | None:
    """None for a model that does not name them."""
    if not isinstance(model, TreeEnsemble | ExportedModel):
        return None
    names = model.label.classes if isinstance(model, TreeEnsemble) else model.preprocessing.labels
    if not names or (
        isinstance(model, ExportedModel) and not isinstance(model.preprocessing.target, Classes)
    ):
        raise InvalidInput("Evaluate is for models of one label with classes, and this is not one.")
    return list(names)


def digest_of(model: ExportedModel | nn.Module) -> str:
    module = model if isinstance(model, nn.Module) else model.model
    tensors = {n: t.cpu() for n, t in module.state_dict().items() if isinstance(t, torch.Tensor)}
    steps = "" if isinstance(model, nn.Module) else model.preprocessing.to_json()
    return hashlib.sha256((weights_sha256(tensors) + steps).encode()).hexdigest()


def of_trees(model: TreeEnsemble, read: ColumnReader, label: str | None) -> Scores:
    own = TreeLabel(label or model.label.column, model.label.classes, model.label.numbers)
    names, coded = model.columns
    table = SiteTable(read([own.column, *names], [own.column, *coded]))
    return own.read(table), _all_classes(model.predictions(table))


def of_export(model: ExportedModel, read: ColumnReader, label: str | None) -> Scores:
    inputs, target = model.preprocessing.inputs, model.preprocessing.target
    if not isinstance(inputs, Columns) or not isinstance(target, Classes):
        raise InvalidInput("This model does not read tables. Pass its .model, and tensors as data.")
    own = TreeLabel(label or inputs.label, list(target.names), target.numbers)
    names = [feature.column for feature in inputs.features]
    coded = [feature.column for feature in inputs.features if isinstance(feature, Category)]
    table = SiteTable(read([own.column, *names], [own.column, *coded]))
    cells = zip(*(_cells(table, name) for name in names), strict=True)
    x = model.preprocessing.encode([dict(zip(names, row, strict=True)) for row in cells])
    return own.read(table), _probabilities(model.model, x.split(_BATCH))


def of_columns(
    model: nn.Module | None,
    read: ColumnReader,
    label: str,
    names: Sequence[str],
    positive: Sequence[Value] | None,
) -> Scores:
    """The columns are the model's inputs; or without a model, one holds the probabilities."""
    table = SiteTable(read([label, *names]))
    x = np.array([table.numbers(name) for name in names])
    if positive is None:
        try:
            classes = table.numbers(label)
        except InvalidInput:
            raise InvalidInput(
                f"{label!r} holds text. List its values that mean yes in positive."
            ) from None
    else:
        codes = table.codes(label, keys := [value_key(as_text(each)) for each in positive])
        classes = np.where(codes < 0, np.nan, codes < len(keys))
    classes, x = np.where(np.isnan(x).any(0), np.nan, classes), np.nan_to_num(x)
    if model is not None:
        return classes, _probabilities(model, torch.from_numpy(x.T).split(_BATCH))
    if ((x < 0) | (x > 1)).any():
        raise InvalidInput(f"{names[0]!r} must hold probabilities, from 0 to 1.")
    return classes, _all_classes(x)


def of_examples(model: nn.Module, data: Any) -> Scores:
    """Pairs of an input and a class: a `Dataset`, a `DataLoader`, two arrays or a test split."""
    data = data.test if isinstance(data, ClientData) else data
    if isinstance(data, tuple) and len(data) == 2:
        data = TensorDataset(*map(torch.as_tensor, data))
    if isinstance(data, Dataset):
        data = DataLoader(data, _BATCH)
    if not isinstance(data, DataLoader):
        raise InvalidInput(
            "For a torch model, give each site's test data as (x, y), a Dataset or a DataLoader. "
            "For tables, name label and predictors."
        )
    classes: list[float] = []

    def inputs() -> Any:
        for x, y in data:
            classes.extend(y.flatten().tolist())
            yield x

    probabilities = _probabilities(model, inputs())
    return np.array(classes, np.float64), probabilities


def _probabilities(model: nn.Module, batches: Any) -> Floats:
    """The model gives one output for each class, or one for the second of two."""
    model, outputs, squashed = copy_of(model).eval(), [torch.zeros(0)], False
    like = next(model.parameters(), torch.zeros(0))
    with torch.no_grad(), torch.random.fork_rng([]):  # A DataLoader draws a seed.
        for x in batches:
            x = x.to(like) if x.is_floating_point() else x.to(like.device)
            with _LastSquashed() as last:
                output = model(x)
            squashed = last.values is not None and last.values.equal(output.flatten())
            outputs.append(output.reshape(len(x), -1).double().cpu())
    scores = np.atleast_2d(torch.cat(outputs).numpy().T)
    if not np.isfinite(scores).all():
        raise InvalidInput("The model's outputs are not all finite.")
    if not squashed:
        scores = special.expit(scores) if len(scores) == 1 else special.softmax(scores, 0)
    return _all_classes(scores)


class _LastSquashed(TorchFunctionMode):
    """Keeps what the last sigmoid or softmax gave. If a model returns that, it gives probabilities
    rather than logits, which the outputs' range alone cannot prove.
    """

    values: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit", "softmax"):
            self.values = result.flatten()
        return result


def _all_classes(probabilities: Floats) -> Floats:
    return (
        np.vstack([1 - probabilities, probabilities]) if len(probabilities) == 1 else probabilities
    )


def _cells(table: SiteTable, name: str) -> list[Any]:
    if not table.is_text(name):
        return list(table.numbers(name).tolist())
    column = table.categories(name)
    return [(*column.values, None)[code] for code in column.codes]
