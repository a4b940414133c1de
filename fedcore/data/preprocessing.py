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
from fedcore.settings.checks import plain

_VERSION = 1
_NEWEST_VERSION = 3
_GIVEN = "The input"


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """Turns raw examples into a model's inputs, and its outputs into labels.

    `load` fits one. A run from an experiment stores it, and an export carries it. It holds scales,
    categories and common words, which a run's differential privacy does not cover.

    A table's columns become inputs as follows:

    - **Numbers** give one normalized input. A missing value gets the mean. If any training row
      lacks the value, a second input says whether it is missing.
      A stray word among them, or a unit after each, is an error that names the cell. A scale such
      as 0, 1, 2, 3+ is read as categories.
    - **Dates** are numbers: days since 30 December 1899, as spreadsheets count.
    - **Categories** give an input for each of the 256 commonest. Case, spacing and a closing full
      stop do not count, and a missing or new value sets no input. Numbers among them are compared
      by value, unless their zeros show them to be codes, as `250.10` beside `250.1`.
    - **Free text** gives an input for each of the 2,000 commonest words that occur in two rows or
      more. Numbers of five digits or more do not count as words.
    - **Identifiers** and columns that never vary give none.

    Inputs are ordered by their content, not by their place or name, so moving columns or dropping
    the header does not change a run's weights.
    """

    version: int = _VERSION
    """The version of the JSON, which is the oldest that can hold it.

    Every release reads 1. Version 2 adds a site's column map, and 3 adds codes, the classes of
    image folders and several label columns. A stored preprocessing keeps its meaning, even where a
    later release would fit another.
    """
    inputs: Inputs | MappedColumns
    """What was fitted to the inputs. Its type is internal."""
    target: Target
    """What was fitted to the label. Its type is internal."""

    def __post_init__(self) -> None:
        # An earlier release must refuse what it would misread, and read all the rest.
        features = self.inputs.features if isinstance(self.inputs, Columns) else ()
        matches = {p.match for p in (*features, self.target) if isinstance(p, Category | Classes)}
        if matches - {"value"} or isinstance(self.target, LabelColumns):
            force_setattr(self, "version", _NEWEST_VERSION)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one encoded example."""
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
        """Write it as JSON, to store it or to give it to a site."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote."""
        try:
            return decode_versioned(text, cls, "The preprocessing", _NEWEST_VERSION, "version")
        except msgspec.DecodeError as error:
            raise InvalidInput(f"This is not what Preprocessing.to_json wrote: {error}.") from None

    def encode(self, rows: Any) -> torch.Tensor:
        """Make a batch of inputs from one raw example or several.

        For a table, give a DataFrame, dicts by column name, or lists in the training table's order.
        The label may be left out, but not a column that the model uses. Give arrays in the form
        that the training data had.
        """
        if isinstance(self.inputs, Columns):
            return _encode_table(self.inputs, _as_table(rows, self.inputs.options))
        return torch.from_numpy(self.inputs.encode(as_batch(rows, self.inputs.given, "Examples")))

    @limits.within_memory()
    def encode_file(
        self, path: str | PathLike[str], *, table: TableOptions | None = None
    ) -> torch.Tensor:
        """Make a batch of inputs from a table, an IDX or `.npy` file, an image or a folder of
        images.

        Images get the training images' size, and come in the order of their paths. A table is read
        with the training tables' options, unless `table` gives others.
        """
        if not isinstance(self.inputs, Columns):
            if images := find_images(Path(path)):
                return self.encode(read_images(images, ImageForm.of_shape(self.inputs.given), []))
            return self.encode(read_array(Path(path)))
        options = table or self.inputs.options
        return _encode_table(self.inputs, read_table(Path(path), options, self.inputs.header))

    def decode(self, outputs: torch.Tensor) -> list[str] | list[float] | list[dict[str, Any]]:
        """Give the label for each row of a model's outputs.

        That is a class's name, a number in the label's own unit, or with several label columns a
        dict of those by column.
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
        return Table.of_frame(_GIVEN, rows, options)
    if isinstance(rows, PathLike):
        raise InvalidInput(f"{rows} is a path, and not rows. Use predict_file, or encode_file.")
    # A `Series` with names for its index is one row by name, as `frame.iloc[0]` gives it.
    if isinstance(named := plain(rows), dict) and any(isinstance(key, str) for key in named):
        rows = named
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
