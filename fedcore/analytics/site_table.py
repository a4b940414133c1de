"""One site's rows as a query sees them, with the limits of that site's policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from fedcore.analytics.arrays import Floats, Integers
from fedcore.analytics.suppression import is_small
from fedcore.data.tables.cells import as_text, name_key, readings, value_key
from fedcore.data.typed import Categories, TypedTable
from fedcore.errors import InvalidInput, PolicyRefused

_USE_MASKS = 'A site whose policy has require=["SecureAggregation"] adds it to a masked sum.'


class DisclosureLimits(Struct, frozen=True, kw_only=True):
    min_rows: int = 0
    min_cell: int = 0
    masked: bool = False
    """The policy requires secure aggregation, so only the sum over all sites can be read."""


class SiteTable:
    """One site's rows as a query sees them. A column that the site lacks is missing in every row.

    A query keeps to the site's policy by calling `check_rows`, and `check_counts` or `rounded`.
    """

    def __init__(self, table: TypedTable, limits: DisclosureLimits | None = None) -> None:
        self.rows = table.rows
        """The number of rows."""
        self.names = tuple(table.columns)
        """The names of the columns."""
        self.limits = limits or DisclosureLimits()
        self.min_cell = self.limits.min_cell
        """The smallest count above zero that the answer to this query may hold."""
        self.cache: dict[Any, Any] = {}
        """A place for what later queries can use again. It may be lost at any time."""
        self.threads = 1
        """How many threads a query may keep busy."""
        self.was_rounded = self.was_unused = False
        self._columns = {name_key(name): column for name, column in table.columns.items()}

    def __len__(self) -> int:
        return self.rows

    def begin(self, *, summed: bool) -> None:
        """Prepare for the next query. The study calls this, and a job does not."""
        self.min_cell = 0 if summed and self.limits.masked else self.limits.min_cell
        self.was_rounded = self.was_unused = False

    def is_text(self, name: str) -> bool:
        """Whether the column was read as categories."""
        return isinstance(self._columns.get(name_key(name)), Categories)

    def numbers(self, name: str) -> Floats:
        """A column as floats, with NaN where a value is missing. Do not change the array."""
        column = self._columns.get(name_key(name))
        if isinstance(column, Categories):
            values = [readings(key).get(".") for key in column.keys]
            if None in values:
                raise InvalidInput(f"{name!r} holds text, and numbers are needed.")
            return np.array([*values, np.nan], np.float64)[column.codes]
        return np.full(self.rows, np.nan) if column is None else column

    def categories(self, name: str) -> Categories:
        """Any column as categories.

        It has the distinct `values`, their `keys` in a spelling that all sites share, and each
        row's place among them as `codes`.
        """
        if isinstance(column := self._columns.get(name_key(name)), Categories):
            return column
        if (key := ("categories", name)) not in self.cache:
            numbers = self.numbers(name)
            distinct = np.unique(numbers[~np.isnan(numbers)])
            codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
            texts = tuple(map(as_text, distinct.tolist()))
            self.cache[key] = Categories(texts, tuple(map(value_key, texts)), codes)
        found: Categories = self.cache[key]
        return found

    def codes(self, name: str, keys: Sequence[str]) -> Integers:
        """Each row's place in `keys`: -1 if it is missing, and `len(keys)` if it is not there."""
        own, places = self.categories(name), {key: place for place, key in enumerate(keys)}
        return np.array([*(places.get(key, len(keys)) for key in own.keys), -1])[own.codes]

    def check_rows(self, used: int) -> None:
        """Raise `PolicyRefused` if this many rows are too few for `min_rows` or `min_cell`.

        With no rows at all, the study warns that the site is unused.
        """
        self.was_unused = not used
        if 0 < used < (least := self.limits.min_rows):
            raise PolicyRefused("min_rows", f"the site has fewer than {least} complete rows.")
        self.check_counts(used, "the complete rows")

    def check_counts(self, counts: ArrayLike, what: str) -> None:
        """Raise `PolicyRefused` if one of these counts is above 0 and below `min_cell`."""
        if is_small(counts, self.min_cell).any():
            self.refuse(f"a count of {what} would be below {self.min_cell}.")

    def refuse(self, reason: str) -> None:
        """Raise `PolicyRefused` under the rule `min_cell`. The coordinator is told the reason."""
        raise PolicyRefused("min_cell", reason if self.limits.masked else f"{reason} {_USE_MASKS}")

    def rounded(self, histogram: Integers, what: str) -> Integers:
        """A histogram in which rows have moved to nearby bins until no count is too small.

        The bins are the last axis. If any row moved, the study warns that its result is
        approximate.
        """
        if not is_small(histogram, least := self.min_cell).any():
            return histogram
        below = histogram.cumsum(-1)
        self.check_counts(total := below[..., -1:], what)
        steps = (below + least // 2) // least * least
        steps = np.where((steps > total - least) | (below == total), total, steps)
        self.was_rounded = True
        return np.diff(steps, prepend=0)
