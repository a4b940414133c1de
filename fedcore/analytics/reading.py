"""Reading one site's table for a job."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from fedcore.analytics.analysis import Analysis
from fedcore.analytics.arrays import Flags
from fedcore.analytics.results import MISSING
from fedcore.analytics.site_table import DisclosureLimits, SiteTable
from fedcore.data.schema.mapping import ColumnMap
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.options import TableOptions
from fedcore.data.typed import Categories, TypedTable, read_columns
from fedcore.errors import InvalidInput, PolicyRefused


class TableReader:
    """A site's file or DataFrame. It keeps a record of what a job has read."""

    def __init__(
        self,
        source: Any,
        options: TableOptions | None = None,
        column_map: ColumnMap | None = None,
        *,
        withhold: Collection[str] = (),
        model: Any = None,
    ) -> None:
        self.source = source
        self.model = model
        self.columns: list[str] = []
        self.notes: list[str] = []
        self._options = options
        self._map = column_map
        if withhold:
            own = column_map or ColumnMap()
            self._map = structs.replace(own, withheld=(*dict.fromkeys((*own.withheld, *withhold)),))

    def __call__(
        self, names: Sequence[str] | None, categorical: Collection[str] = ()
    ) -> TypedTable:
        withheld = {name_key(str(name)) for name in (self._map.withheld if self._map else ())}
        for name in (*(names or ()), *categorical):
            if name_key(name) in withheld:
                raise PolicyRefused("withhold", f"the study would read the column {name!r}.")
        table = read_columns(
            self.source, names, categorical=categorical, table=self._options, column_map=self._map
        )
        self.columns += table.columns
        self.notes += table.notes
        return table

    def table_for(self, job: Analysis[Any], limits: DisclosureLimits | None = None) -> SiteTable:
        if not (table := job.load(self)).rows:
            raise InvalidInput("The table has no rows.")
        return SiteTable(table, limits)

    def tables_by(self, column: str, job: Analysis[Any]) -> dict[str, SiteTable]:
        """One table as several sites'. Rows that name no site make one more."""
        whole, sites = job.load(self), SiteTable(self([column], [column])).categories(column)
        if job.reads() is None:
            others = {n: c for n, c in whole.columns.items() if name_key(n) != name_key(column)}
            whole = structs.replace(whole, columns=others)
        names = (*sites.values, MISSING)
        return {names[n]: SiteTable(_rows(whole, sites.codes == n)) for n in np.unique(sites.codes)}


def _rows(table: TypedTable, chosen: Flags) -> TypedTable:
    def part(column: Any) -> Any:
        if not isinstance(column, Categories):
            return column[chosen]
        used = np.unique((codes := column.codes[chosen])[codes >= 0])
        values, keys = (tuple(each[n] for n in used) for each in (column.values, column.keys))
        return Categories(values, keys, np.where(codes < 0, -1, np.searchsorted(used, codes)))

    return TypedTable({n: part(c) for n, c in table.columns.items()}, int(chosen.sum()), ())
