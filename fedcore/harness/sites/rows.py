"""A site's own rows, encoded as the run's, with all that does not fit."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientData
from fedcore.data import FederatedData, Preprocessing, TableOptions
from fedcore.data.inputs import Columns
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.mapping import ColumnMap, ColumnRule
from fedcore.data.schema.misfits import MatchedTable
from fedcore.data.sources.opening import read_source
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.harness.arguments import as_list, call, located
from fedcore.harness.dataset import load_data, source_of
from fedcore.harness.experiment import Experiment
from fedcore.harness.sites.schema_file import column_rules
from fedcore.settings.checks import did_you_mean

_LOADING_KEYS = (
    *("source", "table", "image_size", "label", "classes"),
    *("test", "test_fraction", "group", "seed"),
)
SITE_KEYS = (*_LOADING_KEYS, "columns", "ignore")
"""The keys of `[data]` that say where a site's rows are, and how they become the run's."""


class SiteRows(Struct, frozen=True, kw_only=True):
    data: FederatedData
    rows: ClientData
    rehearsal: bool = False
    columns: list[str] = []
    """Those that are read, by the run's names."""
    notes: list[str] = []
    misfits: list[str] = []

    def __str__(self) -> str:
        columns = f", in the columns {', '.join(self.columns)}" if self.columns else ""
        return (
            f"{len(self.rows.train):,} train rows, {len(self.rows.test or ()):,} test rows{columns}"
        )


def own_rows(
    experiment: Experiment, run: Preprocessing, withheld: Sequence[str], *, pinned: bool
) -> SiteRows:
    """The rows that are held out test the global model here.

    `pinned` says that `run` has the site's own word for the names and the order of its columns.
    """
    written = experiment.data
    if "source" not in written:
        raise InvalidInput("This site has no data. Name its files with --data or source.")
    ignored = as_list(written.get("ignore"))
    with located("data"):
        rules = column_rules(written.get("columns", {}))
        if not isinstance(inputs := run.inputs, Columns):
            _check_no_columns(withheld)
            return _loaded(experiment, adapted(run, ignore=ignored, rules=rules))
        run = structs.replace(
            run, inputs=structs.replace(inputs, options=_options(written) or inputs.options)
        )
        hidden = [n for n in (*withheld, *ignored) if not _only_groups(n, written, inputs, rules)]
        own = adapted(run, label=written.get("label"), ignore=hidden, rules=rules)
    assert isinstance(own.inputs, Columns)
    needed, misfits, left_out = _needed(inputs), list[str](), set[str]()
    known = [name for name, rule in rules.items() if rule.absent or rule.source is not None]
    known += inputs.header if pinned else ()
    # In a file that both ends share, `ignore` names columns that only the sample need have.
    unread = set(map(name_key, inputs.header)) - set(map(name_key, needed))
    wanted = [*withheld, *(name for name in ignored if name_key(str(name)) not in unread)]
    for table in read_tables(experiment, inputs.options):
        misfits += _unmatched(table, wanted, known, pinned=pinned)
        matched = MatchedTable.of(own.inputs, table)
        misfits += matched.misfits
        left_out |= matched.left_out
    if left_out.intersection(map(name_key, inputs.labels)):
        raise PolicyRefused("withhold", "the run's label is a column that the site holds back.")
    loaded = _loaded(experiment, own)
    notes = [note for note in loaded.notes if note not in misfits]
    if empty := [repr(name) for name in needed if name_key(name) in left_out]:
        notes.append(f"Withheld or absent, and so missing in every row: {listed(empty, 30)}.")
    columns = [name for name in needed if name_key(name) not in left_out]
    return structs.replace(loaded, columns=columns, notes=notes, misfits=misfits)


def share_of(experiment: Experiment, name: str | None, withheld: Sequence[str]) -> SiteRows:
    """A rehearsal: every site loads all the data, and keeps one client's share."""
    written = {key: value for key, value in experiment.data.items() if key != "columns"}
    data = load_data(structs.replace(experiment, data=written))
    if name is None or name not in data.clients:
        raise InvalidInput(
            f"The data has no client {name!r}; it has {listed(data.clients, 10)}. Choose one with "
            "--client. If all these rows are this site's own, pass the coordinator's "
            "--preprocessing or --schema, so that every site encodes its rows alike."
        )
    share = SiteRows(data=data, rows=data.clients[name], rehearsal=True)
    if not isinstance(inputs := data.preprocessing.inputs, Columns):
        _check_no_columns(withheld)
        return share
    misfits = list[str]()
    for table in read_tables(experiment) if withheld else ():
        misfits += _unmatched(table, withheld, inputs.header, pinned=True)
        hidden = ColumnMap(withheld=tuple(withheld)).left_out(table)
        if read := [each for each in _needed(inputs) if name_key(each) in hidden]:
            raise PolicyRefused("withhold", f"the run would read the column {read[0]!r}.")
    return structs.replace(share, columns=_needed(inputs), misfits=misfits)


def read_tables(experiment: Experiment, usual: TableOptions | None = None) -> list[Table]:
    """The site's tables as they are; none if its data is of another kind."""
    written, folder = experiment.data, Path(experiment.folder)
    with located("data"):
        options = _options(written) or usual or TableOptions()
        sources = [source_of(written[key], folder) for key in ("source", "test") if key in written]
        parts = [part for source in sources for part in read_source(source, None, options, [])]
    return [part.table for part in parts if part.x is None]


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


def _needed(inputs: Columns) -> list[str]:
    return [*(feature.column for feature in inputs.features), *inputs.labels]


def _options(written: dict[str, Any]) -> TableOptions | None:
    with located("table"):
        return call(TableOptions, written["table"]) if "table" in written else None


def _loaded(experiment: Experiment, run: Preprocessing) -> SiteRows:
    written = {key: value for key, value in experiment.data.items() if key in _LOADING_KEYS}
    if isinstance(run.inputs, Columns):  # It already says where the label is.
        written.pop("label", None)
    written |= {"clients": 1, "partition": "iid", "preprocessing": run}
    data = load_data(structs.replace(experiment, data=written))
    (rows,) = data.clients.values()
    return SiteRows(data=data, rows=structs.replace(rows, test=data.test), notes=list(data.notes))


def _check_no_columns(withheld: Sequence[str]) -> None:
    if withheld:
        raise PolicyRefused("withhold", "the site's data is no table, so it has no columns.")


def _unmatched(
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
