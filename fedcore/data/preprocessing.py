"""The fitted way from raw examples to a model's inputs, and from its outputs to labels."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch
from msgspec.structs import force_setattr, replace

from fedcore.data import limits
from fedcore.data.features import Category
from fedcore.data.inputs import Columns, Inputs, as_batch
from fedcore.data.schema.mapping import MappedColumns
from fedcore.data.sources.idx import read_array
from fedcore.data.sources.images import ImageForm, find_images, read_images
from fedcore.data.tables.formats import read_table
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.targets import Classes, LabelColumns, Target
from fedcore.errors import InvalidInput
from fedcore.formats import decode_versioned

_VERSION = 1
_NEWEST_VERSION = 3
"""It adds several label columns, and categories that are matched as they are written."""
_GIVEN = "The input"


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """Everything besides the weights that a prediction needs."""

    version: int = _VERSION
    inputs: Inputs | MappedColumns
    target: Target

    def __post_init__(self) -> None:
        # What an earlier release can read stays in its version, and the rest it must refuse.
        features = self.inputs.features if isinstance(self.inputs, Columns) else ()
        matches = {p.match for p in (*features, self.target) if isinstance(p, Category | Classes)}
        if matches - {"value"} or isinstance(self.target, LabelColumns):
            force_setattr(self, "version", _NEWEST_VERSION)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    @property
    def input_names(self) -> tuple[str, ...]:
        """What each input of a table stands for, such as "age" or "city = basel"."""
        features = self.inputs.features if isinstance(self.inputs, Columns) else ()
        return tuple(name for feature in features for name in feature.names)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, or of each of several label columns; empty for regression."""
        return self.target.names

    @property
    def outputs(self) -> int:
        """The width of the model's last layer."""
        target = self.target
        return len(target.columns if isinstance(target, LabelColumns) else target.names) or 1

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return decode_versioned(text, cls, "The preprocessing", _NEWEST_VERSION, "version")
        except msgspec.DecodeError as error:
            raise InvalidInput(f"This is not what Preprocessing.to_json wrote: {error}.") from None

    def encode(self, rows: Any) -> torch.Tensor:
        """A batch of inputs from one raw example or several.

        A table's row is a dict by column name, or a list in the training table's order, with or
        without the label; a DataFrame works too. Arrays come in the form they were trained on.
        """
        if isinstance(self.inputs, Columns):
            return _encode_table(self.inputs, _as_table(rows, self.inputs.options))
        return torch.from_numpy(self.inputs.encode(as_batch(rows, self.inputs.given, "Examples")))

    @limits.within_memory()
    def encode_file(
        self, path: str | PathLike[str], *, table: TableOptions | None = None
    ) -> torch.Tensor:
        """A batch of inputs from every row of a table, or every array of an IDX or .npy file.

        An image, or a folder of them in the order of their paths, gets the training images' size.
        """
        if not isinstance(self.inputs, Columns):
            if images := find_images(Path(path)):
                return self.encode(read_images(images, ImageForm.of_shape(self.inputs.given), []))
            return self.encode(read_array(Path(path)))
        options = table or self.inputs.options
        return _encode_table(self.inputs, read_table(Path(path), options, self.inputs.header))

    def decode(self, outputs: torch.Tensor) -> list[str] | list[float] | list[dict[str, Any]]:
        """The label for each row of a model's outputs: a class's name, or a number in its unit.

        With several label columns, it is a dict of those by column.
        """
        values = np.atleast_2d(outputs.detach().cpu().double().numpy())
        width = self.outputs
        if values.shape[1:] != (width,):
            raise InvalidInput(f"Outputs must have the shape (rows, {width}), not {values.shape}.")
        return self.target.decode(values)


def _encode_table(inputs: Columns, table: Table) -> torch.Tensor:
    return torch.from_numpy(inputs.encode(inputs.match(table).columns, len(table)))


def _as_table(rows: Any, options: TableOptions) -> Table:
    if hasattr(rows, "columns"):
        return Table.of_values(_GIVEN, {name: list(rows[name]) for name in rows.columns}, options)
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    rows = [rows] if isinstance(rows, Mapping | str) else list(rows)
    if not rows:
        raise InvalidInput("There are no rows to encode.")
    if all(isinstance(row, Mapping) for row in rows):
        return Table.of_records(_GIVEN, rows, options)
    rows = rows if all(isinstance(row, list | tuple) for row in rows) else [rows]
    if len({len(row) for row in rows}) > 1:
        raise InvalidInput("The rows differ in length. Put None where a value is missing.")
    columns = dict(enumerate(zip(*rows, strict=True), start=1))
    return replace(Table.of_values(_GIVEN, columns, options), named=False)
