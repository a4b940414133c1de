"""What every source is read into."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data import limits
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
    label: str | tuple[str, ...] | None = None
    """The label's column or columns, where the source itself says."""
    classes: tuple[str, ...] | None = None
    """The classes in their order, where the source says; empty if it only says that there are."""
    prepared: bool = False
    """Whether `x` comes from the user's own code, and must be left as it is."""
    named: bool = False
    """Whether `name` is the client's own, and not a path to shorten."""
    from_images: bool = False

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
        labels = _label_columns(label, np.asarray(columns[label]), source)
        others = {key: values for key, values in columns.items() if key != label}
        table = Table.of_values(source, labels | others, options)
        if len(table) != len(x):
            raise InvalidInput(f"{source} has {len(x):,} examples but {len(table):,} labels.")
        return cls(name, table, x, label=label if len(labels) == 1 else tuple(labels))

    def take(self, rows: NDArray[np.bool_]) -> "Part":
        if rows.all():
            return self
        return replace(
            self, table=self.table.take(rows), x=None if self.x is None else self.x[rows]
        )


def _label_columns(name: str, y: NDArray[Any], source: str) -> dict[str, NDArray[Any]]:
    if y.ndim == 1 or y.shape[1:] == (1,):
        return {name: y.reshape(-1)}
    flags = y.ndim == 2 and np.isin(y, (0, 1)).all()
    if flags and (y.sum(axis=1) == 1).all():
        return {name: y.argmax(axis=1)}
    # Rows of other whole numbers are more likely sequences than quantities.
    if y.size and (flags or (y.ndim == 2 and y.dtype.kind == "f")):
        limits.check_columns(f"The labels of {source}", y.shape[1])
        return {f"{name} {n}": column.astype(np.float64) for n, column in enumerate(y.T, start=1)}
    raise InvalidInput(
        f"The labels of {source} have the shape {y.shape}. Give each example one label, or one "
        "row of 0 and 1 or of floats, or pass such data to Federation as `clients`."
    )
