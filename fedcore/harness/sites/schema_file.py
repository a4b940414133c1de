"""Reading a schema, and the `[data.columns]` table by which a site meets it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedcore.data.schema.definition import Schema, SchemaColumn
from fedcore.data.schema.mapping import ColumnRule
from fedcore.errors import InvalidInput
from fedcore.harness.arguments import call, located
from fedcore.harness.experiment import Experiment
from fedcore.harness.toml import read_toml

T = TypeVar("T")


def schema_of(experiment: Experiment) -> Schema | None:
    """The label is the schema's own, or else the experiment's."""
    if experiment.schema is None:
        return None
    path = Path(experiment.folder, Path(experiment.schema).expanduser())
    with located(str(path)):
        table = read_toml(path, kind="schema")
        if "label" not in table and "label" in experiment.data:
            table["label"] = experiment.data["label"]
        if "columns" in table:
            table["columns"] = _by_column(table["columns"], _schema_column)
        return call(Schema, table)


def column_rules(table: Any) -> dict[str, ColumnRule]:
    return _by_column(table, _column_rule)


def _by_column(table: Any, read: Callable[[Any], T]) -> dict[str, T]:
    if not isinstance(table, dict):
        raise InvalidInput("columns must be a table, with a key for each column's name.")
    found = {}
    for name, written in table.items():
        try:
            found[name] = read(written)
        except InvalidInput as error:
            # TOML reads ph.ecog = ... as a table named ph, with one key.
            dotted = "There is no key" in str(error) and len(written) == 1
            fix = " Put a column's name in quotes if it has a dot." * dotted
            raise InvalidInput(f"columns.{name}: {error}{fix}") from None
    return found


def _schema_column(written: Any) -> SchemaColumn:
    """A list stands for the categories, and a word for the type."""
    if isinstance(written, list):
        written = {"type": "category", "categories": written}
    return call(SchemaColumn, written if isinstance(written, dict) else {"type": written})


def _column_rule(written: Any) -> ColumnRule:
    """A name or a number stands for `from`."""
    table = written if isinstance(written, dict) else {"from": written}
    recode = table.get("recode")
    if isinstance(recode, dict) and any(isinstance(each, dict) for each in recode.values()):
        raise InvalidInput('In recode, put a value with a dot in quotes, as in { "1.5" = "low" }.')
    return call(ColumnRule, table, spelled={"source": "from"})
