"""All the labelled examples of all parts, with their columns matched up."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data.inputs import as_batch
from fedcore.data.sources.part import Part
from fedcore.data.tables.column import Column
from fedcore.data.tables.matching import choices, find_column, name_alike
from fedcore.data.tables.table import Table
from fedcore.data.targets import Task, labelled_rows
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput

Names: TypeAlias = Sequence[str | int] | str | int | None
"""Columns by name, or by number from 1."""


def as_names(names: Names) -> list[str | int]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


class Examples(msgspec.Struct, frozen=True):
    parts: list[Part]
    model: Table
    """The table by which users name and number columns."""
    label_keys: tuple[str, ...]

    @classmethod
    def gather(
        cls, parts: Sequence[Part], labels: Sequence[str | int], task: Task | None, notes: list[str]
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
        stated = as_names(parts[0].label)
        if (
            len(stated) > max(1, len(labels))
            or not labels
            or len(stated) == len(model.columns) == 1
        ):
            labels = stated
        if not labels:
            raise InvalidInput(
                f"Say with `label` (--label) which column of {model.origin.source} is to be "
                f"predicted. {choices(model)}"
            )
        keys = tuple(find_column(model, label, "label") for label in labels)
        if len(set(keys)) < len(keys):
            raise InvalidInput(f"`label` lists a column twice: {listed(labels)}. List each once.")
        named = [replace(part, table=table) for part, table in zip(parts, tables, strict=True)]
        return cls(named, model, keys)._labelled(task, notes)

    def _labelled(self, task: Task | None, notes: list[str]) -> "Examples":
        """Without the rows that lack a label."""
        kept = []
        by_label = [labelled_rows(sites, task) for sites in self.labels]
        for part, own in zip(self.parts, zip(*by_label, strict=True), strict=True):
            origin, rows = part.table.origin, np.logical_and.reduce(own)
            if not rows.any():
                names = listed(repr(self.model.columns[key].name) for key in self.label_keys)
                raise InvalidInput(f"No row of {origin.source} has a value for the label {names}.")
            if not rows.all():
                lines = origin.lines[~rows]
                why = "no label" if len(own) == 1 else "a label missing"
                notes.append(
                    f"{origin.source}: left out {counted(len(lines), 'row')} with {why} "
                    f"({origin.unit} {listed(lines[:8], of=len(lines))})."
                )
            kept.append(part.take(rows))
        return replace(self, parts=kept)

    @property
    def labels(self) -> list[list[Column]]:
        """For each label, its column in each part."""
        return [self.column(key, "label") for key in self.label_keys]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """Each part's inputs, unless those are columns."""
        found = [(part.x, part.table.origin.source) for part in self.parts if part.x is not None]
        return [as_batch(x, found[0][0].shape[1:], f"The examples of {name}") for x, name in found]

    def keys(self, wanted: Names, role: str) -> set[str]:
        """The keys of the columns that a user listed as `role`."""
        return {find_column(self.model, name, role) for name in as_names(wanted)}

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
