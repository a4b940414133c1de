"""The tensors behind a data set, from which a whole batch can be gathered in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fedcore.errors import InvalidInput
from fedcore.work.data_forms import as_rows, as_tensor

Columns = tuple[Sequence[Tensor], Tensor | None]
"""The tensors, and which of their rows are the data set's, if not all."""


def backing_tensors(data: Any) -> Columns | None:
    """Return None unless gathering from the tensors is the same as indexing row by row. A subclass
    may transform its examples, so only the exact classes qualify.
    """
    if type(data := as_rows(data)) is TensorDataset:
        return data.tensors, None
    if type(data) is not Subset or (inner := backing_tensors(data.dataset)) is None:
        return None
    tensors, rows = inner
    given: Any = data.indices
    chosen = given if isinstance(given, Tensor) else as_tensor(np.array(given))
    if chosen.dtype is torch.bool or chosen.ndim != 1:
        raise InvalidInput(
            "A Subset takes a flat list of row numbers, not a mask or a table. Pass "
            "numpy.flatnonzero(mask)."
        )
    chosen = chosen.to(torch.int64)
    count = len(tensors[0] if rows is None else rows)
    if len(chosen):
        lowest, highest = map(int, chosen.aminmax())
        if lowest < -count or highest >= count:
            return None  # Indexing will name the row that is not there.
        chosen = chosen % count if lowest < 0 else chosen
    return tensors, chosen if rows is None else rows[chosen]
