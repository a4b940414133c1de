"""What every source is read into."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.errors import InvalidInput


class Part(msgspec.Struct, frozen=True):
    """The training or the test examples of one file, group or site."""

    name: str
    table: Table
    """The label, and any other values of which each example has one."""
    x: NDArray[Any] | None = None
    """The inputs, unless they are the table's other columns."""
    is_test: bool = False
    label: str | None = None
    """The label's column, where the source itself says."""
    classes: tuple[str, ...] | None = None
    """The classes in their order, where the source itself says."""
    prepared: bool = False
    """Whether `x` comes from the user's own code, and must be left as it is."""

    @classmethod
    def of_arrays(
        cls, name: str, source: str, x: Any, columns: Mapping[str, Any], options: TableOptions
    ) -> Self:
        """The first of `columns` is the label."""
        x = np.asarray(x)
        x = x[:, None] if x.ndim == 1 else x
        if x.dtype.kind not in "biuf" or not x.ndim:
            raise InvalidInput(f"The inputs of {source} must be rows of numbers, not {x.dtype}.")
        label = next(iter(columns))
        values = {**columns, label: _one_label_each(np.asarray(columns[label]), source)}
        table = Table.of_values(source, values, options)
        if len(table) != len(x):
            raise InvalidInput(f"{source} has {len(x):,} examples but {len(table):,} labels.")
        return cls(name, table, x, label=label)

    def take(self, rows: NDArray[np.bool_]) -> "Part":
        if rows.all():
            return self
        return replace(
            self, table=self.table.take(rows), x=None if self.x is None else self.x[rows]
        )


def _one_label_each(y: NDArray[Any], source: str) -> NDArray[Any]:
    if y.ndim == 1 or y.shape[1:] == (1,):
        return y.reshape(-1)
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return np.asarray(y.argmax(axis=1))
    raise InvalidInput(
        f"The labels of {source} have the shape {y.shape}. Give one label for each example, "
        "or pass such data to Federation as `clients`."
    )
