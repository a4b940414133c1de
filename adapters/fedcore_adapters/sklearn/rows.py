"""A client's data as an estimator takes it."""

from typing import Any

import numpy as np
from msgspec import Struct
from sklearn.utils import check_array
from torch import Tensor

from fedcore.clients import is_loader_or_dataset
from fedcore.errors import InvalidInput
from fedcore.tasks import columns_of
from fedcore.work import length_of


class LabelledRows(Struct, frozen=True):
    x: Any
    """As it was given, so a table keeps its columns' names."""
    y: np.ndarray[Any, Any]
    weight: np.ndarray[Any, Any] | None = None

    @property
    def weighting(self) -> dict[str, Any]:
        """For a function that may know no sample weights."""
        return {} if self.weight is None else {"sample_weight": self.weight}


def labelled_rows(data: Any, *, classifies: bool) -> LabelledRows:
    """From `(X, y)`, `(X, y, sample_weight)`, or a data set of such rows, which are flattened."""
    if is_loader_or_dataset(data):
        data = columns_of(data)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InvalidInput(
            f"SklearnTask cannot read a {type(data).__name__} as data. Give each client (X, y), "
            "or (X, y, sample_weight)."
        )
    x, y, *weight = (each.numpy(force=True) if isinstance(each, Tensor) else each for each in data)
    if isinstance(data[0], Tensor) and x.ndim > 2:
        x = x.reshape(len(x), -1)
    y = np.asarray(y)
    if y.shape[:1] != (count := length_of(x),):
        raise InvalidInput(f"A client's X has {count} rows, but its y has the shape {y.shape}.")
    if classifies and y.shape[1:] == (1,):
        y = y[:, 0]
    return LabelledRows(x, y, *(np.asarray(each, float) for each in weight))


def as_numbers(x: Any, dtype: Any) -> Any:
    try:
        return check_array(x, accept_sparse="csr", dtype=dtype, input_name="X")
    except ValueError as error:
        why = str(error).splitlines()[0].rstrip(".:")
        raise InvalidInput(
            f"A client's X is no table of finite numbers: {why}. "
            "Encode text and fill gaps first, or in a Pipeline's fitted steps."
        ) from None


def column_names(x: Any) -> list[str] | None:
    names = list(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def in_order(x: Any, names: list[str] | None) -> Any:
    """A table with its columns in the model's order."""
    own = column_names(x)
    if own is None or names is None or own == names:
        return x
    for name in sorted({*own} ^ {*names}):
        raise InvalidInput(
            f"The data {'has' if name in own else 'lacks'} the column {name!r}, unlike the model. "
            "Give all clients the same columns: after pandas.get_dummies, reindex them."
        )
    return x[names]
