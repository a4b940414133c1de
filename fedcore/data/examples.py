"""All the labelled examples of all parts, with their columns matched up."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data.inputs import as_batch
from fedcore.data.sources.part import Part
from fedcore.data.tables.matching import choices, find_column, name_alike
from fedcore.data.tables.table import Column, Table
from fedcore.data.targets import Task, labelled_rows
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput


class Examples(msgspec.Struct, frozen=True):
    parts: list[Part]
    model: Table
    """The table by which users name and number columns."""
    label: str

    @classmethod
    def gather(
        cls, parts: Sequence[Part], label: str | int | None, task: Task | None, notes: list[str]
    ) -> "Examples":
        if all(part.is_test for part in parts):
            raise InvalidInput("There are no examples to train on. Give training data too.")
        if len({part.x is None for part in parts}) > 1:
            raise InvalidInput("Some sources are tables and some are arrays. Give one kind.")
        parts = sorted(parts, key=lambda part: part.is_test)
        tables, model = name_alike([part.table for part in parts])
        notes += [note for table in tables for note in table.notes]
        if unnamed := [Path(table.origin.source).name for table in tables if not table.named]:
            notes.append(f"No header, so columns go by position: {listed(unnamed)}.")
        if label is None or (parts[0].label and len(model.columns) == 1):
            label = parts[0].label
        if label is None:
            raise InvalidInput(
                f"Say with `label` (--label) which column of {model.origin.source} is to be "
                f"predicted. {choices(model)}"
            )
        named = [replace(part, table=table) for part, table in zip(parts, tables, strict=True)]
        every = cls(named, model, find_column(model, label, "label"))
        kept = []
        for part, rows in zip(named, labelled_rows(every.labels, task), strict=True):
            origin = part.table.origin
            if not rows.any():
                name = model.columns[every.label].name
                raise InvalidInput(f"No row of {origin.source} has a value for the label {name!r}.")
            if not rows.all():
                lines = origin.lines[~rows]
                notes.append(
                    f"{origin.source}: left out {counted(len(lines), 'row')} with no label "
                    f"({origin.unit} {listed(lines)})."
                )
            kept.append(part.take(rows))
        return replace(every, parts=kept)

    @property
    def labels(self) -> list[Column]:
        return self.column(self.label, "label")

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """Each part's inputs, unless those are columns."""
        found = [(part.x, part.table.origin.source) for part in self.parts if part.x is not None]
        return [as_batch(x, found[0][0].shape[1:], f"The examples of {name}") for x, name in found]

    def keys(self, wanted: Iterable[str | int] | str | int, role: str) -> set[str]:
        """The keys of the columns that a user listed as `role`."""
        names = [wanted] if isinstance(wanted, str | int) else wanted
        return {find_column(self.model, name, role) for name in names}

    def column(self, key: str, role: str) -> list[Column]:
        """A column that every part must have."""
        name = self.model.columns[key].name
        return [part.table.columns[find_column(part.table, name, role)] for part in self.parts]

    def by_row(self, values: Sequence[Any]) -> NDArray[Any]:
        """One value for each part, spread over its rows."""
        return np.repeat(values, [len(part.table) for part in self.parts])

    def by_part(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """One value for each row, cut up by part."""
        return np.split(values, np.cumsum([len(part.table) for part in self.parts])[:-1])
