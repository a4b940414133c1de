"""A site's own tables under a run's names, without the columns that it holds back."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore.data import Preprocessing, TableOptions
from fedcore.data.inputs import Columns
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.mapping import ColumnMap, ColumnRule
from fedcore.data.schema.misfits import MatchedTable
from fedcore.data.sources.opening import read_source
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.table import Table
from fedcore.errors import InvalidInput
from fedcore.harness.arguments import as_list, call, located
from fedcore.harness.dataset import source_of
from fedcore.harness.experiment import Experiment
from fedcore.harness.sites.schema_file import column_rules
from fedcore.settings.checks import did_you_mean

STUDY_KEYS = ("source", "table", "label", "columns", "ignore")
"""The keys of `[data]` that count in a study."""


class ReadableTable(Struct, frozen=True):
    table: Table
    """Under the names that the site has given its columns, and without those that it holds back."""
    misfits: list[str]


def read_tables(experiment: Experiment, usual: TableOptions | None = None) -> list[Table]:
    """The site's tables as they are; none if its data is of another kind."""
    written, folder = experiment.data, Path(experiment.folder)
    with located("data"):
        options = _options(written) or usual or TableOptions()
        sources = [source_of(written[key], folder) for key in ("source", "test") if key in written]
        parts = [part for source in sources for part in read_source(source, None, options, [])]
    return [part.table for part in parts if part.x is None]


def matched_tables(
    experiment: Experiment, run: Preprocessing, withheld: Sequence[str], *, pinned: bool
) -> tuple[Preprocessing, list[MatchedTable]]:
    """The run's preprocessing as this site reaches it, and what that makes of its tables."""
    written, inputs, ignored = experiment.data, run.inputs, ignored_by(experiment)
    assert isinstance(inputs, Columns)
    with located("data"):
        rules, options = rules_of(experiment), _options(written) or inputs.options
        hidden = [n for n in (*withheld, *ignored) if not _only_groups(n, written, inputs, rules)]
        run = structs.replace(run, inputs=structs.replace(inputs, options=options))
        own = adapted(run, label=written.get("label"), ignore=hidden, rules=rules)
    assert isinstance(own.inputs, Columns)
    known = [*_placed(rules), *(inputs.header if pinned else ())]
    # In a file that both ends share, `ignore` names columns that only the sample need have.
    unread = set(map(name_key, inputs.header)) - set(map(name_key, columns_needed(inputs)))
    wanted = [*withheld, *(name for name in ignored if name_key(str(name)) not in unread)]
    matches = []
    for table in read_tables(experiment, options):
        unmatched = list(unmatched_names(table, wanted, known, pinned=pinned))
        matched = MatchedTable.of(own.inputs, table)
        matches.append(structs.replace(matched, misfits=unmatched + matched.misfits))
    return own, matches


def study_table(
    experiment: Experiment, pinned: Preprocessing | None, withheld: Sequence[str]
) -> ReadableTable:
    """All that a study may read: with the site's own schema or preprocessing, only its columns."""
    check_has_data(experiment)
    written = {key: value for key, value in experiment.data.items() if key in STUDY_KEYS}
    experiment = structs.replace(experiment, data=written)
    if len(tables := read_tables(experiment)) != 1:
        raise InvalidInput("A study reads one table at each site. Give just one with --data.")
    if pinned is not None and isinstance(pinned.inputs, Columns):
        (matched,) = matched_tables(experiment, pinned, withheld, pinned=True)[1]
        kept = set(map(name_key, columns_needed(pinned.inputs))) - matched.left_out
        columns = {key: each for key, each in matched.table.columns.items() if key in kept}
        return ReadableTable(structs.replace(matched.table, columns=columns), matched.misfits)
    with located("data"):
        rules, hidden = rules_of(experiment), (*withheld, *ignored_by(experiment))
    column_map = ColumnMap(rules=rules, withheld=hidden)
    column_map.check_sources(tables[0])
    misfits = list(unmatched_names(tables[0], hidden, _placed(rules), pinned=False))
    return ReadableTable(column_map.apply(tables[0]), misfits)


def unmatched_names(
    table: Table, withheld: Sequence[str | int], known: Sequence[str], *, pinned: bool
) -> Iterator[str]:
    """Of each withheld name that is not the table's. It is an error if the column may be read.

    `known` are further names that the site itself has given to columns. The run's names do not
    count, since a coordinator could pass a column without a header off as another.
    """
    source, names = table.origin.source, [column.name for column in table.columns.values()]
    keys = {*map(name_key, (*names, *known)), *(str(n + 1) for n in range(len(names)))}
    for name in withheld:
        if name_key(str(name)) in keys:
            continue
        problem = f"{source} has no column {name!r} to withhold."
        if not table.named and not pinned:
            raise InvalidInput(
                f"{problem} It has no header, so give the column's number from 1, or pass --schema."
            )
        if fix := did_you_mean(name, [*names, *known]):
            raise InvalidInput(problem + fix)
        yield problem


def columns_needed(inputs: Columns) -> list[str]:
    return [*(feature.column for feature in inputs.features), *inputs.labels]


def ignored_by(experiment: Experiment) -> list[str | int]:
    return as_list(experiment.data.get("ignore"))


def rules_of(experiment: Experiment) -> dict[str, ColumnRule]:
    return column_rules(experiment.data.get("columns", {}))


def check_has_data(experiment: Experiment) -> None:
    if "source" not in experiment.data:
        raise InvalidInput("This site has no data. Name its files with --data or source.")


def _placed(rules: Mapping[str, ColumnRule]) -> list[str]:
    return [name for name, rule in rules.items() if rule.absent or rule.source is not None]


def _only_groups(
    name: object, written: dict[str, Any], inputs: Columns, rules: Mapping[str, ColumnRule]
) -> bool:
    """Whether it is the `group`, such as a patient's number, and no input can come from it."""
    reached = [*inputs.header, *(str(rule.source) for rule in rules.values())]
    by_name = not any(each.isdecimal() for each in (str(name), *reached))
    key = name_key(str(name))
    return (
        by_name and key == name_key(str(written.get("group"))) and key not in map(name_key, reached)
    )


def _options(written: dict[str, Any]) -> TableOptions | None:
    with located("table"):
        return call(TableOptions, written["table"]) if "table" in written else None
