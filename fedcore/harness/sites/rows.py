"""A site's own rows, encoded as the run's, with all that does not fit."""

from collections.abc import Sequence

from msgspec import Struct, structs

from fedcore.clients import ClientData
from fedcore.data import FederatedData, Preprocessing
from fedcore.data.inputs import Columns
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.mapping import ColumnMap
from fedcore.data.tables.cells import name_key
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.harness.arguments import located
from fedcore.harness.dataset import load_data
from fedcore.harness.experiment import Experiment
from fedcore.harness.sites.tables import (
    check_has_data,
    columns_needed,
    ignored_by,
    matched_tables,
    read_tables,
    rules_of,
    unmatched_names,
)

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
    check_has_data(experiment)
    if not isinstance(run.inputs, Columns):
        _check_no_columns(withheld)
        with located("data"):
            own = adapted(run, ignore=ignored_by(experiment), rules=rules_of(experiment))
        return _loaded(experiment, own)
    own, matches = matched_tables(experiment, run, withheld, pinned=pinned)
    left_out = {key for each in matches for key in each.left_out}
    if left_out.intersection(map(name_key, run.inputs.labels)):
        raise PolicyRefused("withhold", "the run's label is a column that the site holds back.")
    loaded, needed = _loaded(experiment, own), columns_needed(run.inputs)
    misfits = [misfit for each in matches for misfit in each.misfits]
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
        misfits += unmatched_names(table, withheld, inputs.header, pinned=True)
        hidden = ColumnMap(withheld=tuple(withheld)).left_out(table)
        if read := [each for each in columns_needed(inputs) if name_key(each) in hidden]:
            raise PolicyRefused("withhold", f"the run would read the column {read[0]!r}.")
    return structs.replace(share, columns=columns_needed(inputs), misfits=misfits)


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
