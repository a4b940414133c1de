"""A column that says yes or no: whether a patient had the outcome, or the event."""

import re
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from fedcore.analytics import catalog
from fedcore.analytics.arrays import Floats
from fedcore.analytics.catalog import Value, Variable
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.site_table import SiteTable
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

UNNAMED = 2.0
"""In place of 0 or 1, for a value that no site has named."""

_USUAL = re.compile(
    r"-1 1|0(\D.*)? 1(\D.*)?|no? y(es)?|f(alse)? t(rue)?|neg(ative)? pos(itive)?|absent present"
    r"|alive (dead|deceased|died)|censored .*"
)
"""The two keys, in order, of a column in which the second plainly means yes."""


class BinaryColumn(Struct, frozen=True):
    name: str
    keys: list[str]
    positive: list[str]
    meaning: str
    """Such as "status = 1"."""

    def read(self, table: SiteTable) -> Floats:
        """1, 0, `UNNAMED`, or NaN where it is missing."""
        values = np.array([*(key in self.positive for key in self.keys), UNNAMED, np.nan])
        return values[table.codes(self.name, self.keys)]


async def binary_column(
    sites: Consortium, column: Variable, positive: Sequence[Value] | None
) -> BinaryColumn:
    """Without `positive`, it has two values, and the later in order is the yes."""
    if column.categories is None and column.coded:
        column = (await catalog.with_categories(sites, [column]))[column.name]
    if column.categories is None:
        raise InvalidInput(
            f"{column.name!r} must say yes or no, as 0 and 1 do, but it has many different values. "
            "Choose another column."
        )
    if positive is not None:
        keys = [column.key_of(value, "positive") for value in positive]
    elif len(column.keys) == 2:
        keys = column.keys[1:]
        if not _USUAL.fullmatch(" ".join(column.keys)):
            no, yes = column.categories.values()
            sites.warn(
                "positive-guessed",
                f"In {column.name!r}, {yes!r} counts as yes and {no!r} as no, only because it is "
                "later in order. Name the value that means yes in positive.",
                column.name,
            )
    else:
        values = listed(map(repr, column.categories.values()), 12)
        raise InvalidInput(
            f"{column.name!r} must have two values, but it has {values or 'none'}. List those that "
            "mean yes in positive."
        )
    meaning = f"{column.name} = {' or '.join(column.categories[key] for key in keys)}"
    return BinaryColumn(column.name, column.keys, keys, meaning)
