"""Agreeing on the sites' columns: which there are, what they hold, and their categories."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec import Struct, structs

from fedcore.analytics.analysis import query
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.site_table import SiteTable
from fedcore.clients import ClientId
from fedcore.data.tables.cells import as_text, name_key, readings, value_key
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

Value: TypeAlias = str | bool | int | float
"""A category as a user writes it."""
Content: TypeAlias = Literal["text", "numbers", "nothing"]

MAX_CATEGORIES = 100
_FEW = 20
"""So many categories are never taken for identifiers, and whole numbers below it may be codes."""


class Variable(Struct, frozen=True, kw_only=True):
    """One column, over all sites."""

    name: str
    text: bool
    categorical: bool
    """It holds text, or the job takes its numbers for codes."""
    present: int
    whole: bool
    """It holds only whole numbers."""
    coded: bool
    """It holds only whole numbers from -1 to 19."""
    binary: bool
    """It holds only 0 and 1."""
    identifying: bool
    """It has so many different values that no site names them."""
    categories: dict[str, str] | None = None
    """The label of each key, in order, if the column is taken as categories."""

    @property
    def keys(self) -> list[str]:
        return list(self.categories or ())

    def key_of(self, value: Value, setting: str) -> str:
        by_label = {label: key for key, label in (self.categories or {}).items()}
        if (key := by_label.get(as_text(value), value_key(as_text(value)))) not in self.keys:
            known = listed(map(repr, (self.categories or {}).values()), 12) or "no categories"
            raise InvalidInput(f"{setting}: {self.name!r} has no value {value!r}. It has {known}.")
        return key


@query
def column_contents(table: SiteTable) -> dict[str, Content]:
    def content(name: str) -> Content:
        if table.is_text(name):
            return "text" if table.categories(name).keys else "nothing"
        return "nothing" if np.isnan(table.numbers(name)).all() else "numbers"

    return {name: content(name) for name in table.names}


@query
def column_traits(table: SiteTable, *, names: list[str], counted: list[str]) -> dict[str, Any]:
    """But for the rows that have a value and the number of categories, each is a yes or a no."""
    traits = np.zeros((len(names), 7), np.int64)
    for row, name in zip(traits, names, strict=True):
        if table.is_text(name):
            row[:4] = (table.categories(name).codes >= 0).sum(), 1, 1, 1
        else:
            values = (values := table.numbers(name))[~np.isnan(values)]
            low, high = values.min(initial=0), values.max(initial=0)
            broken = (values != np.rint(values)).any()
            row[:4] = len(values), broken, low < -1 or high >= _FEW, low < 0 or high > 1
            row[4] = not math.isfinite(high - low)
        if name in counted:
            distinct = len(table.categories(name).keys)
            row[5:] = distinct, distinct > MAX_CATEGORIES
    return {"traits": traits}


@query
def category_names(
    table: SiteTable, *, known: dict[str, list[str]], least: int
) -> dict[str, dict[str, str]]:
    """Those that are not yet known, and that at least so many rows have."""
    found = {}
    for name, keys in known.items():
        own = table.categories(name)
        if len(own.keys) <= MAX_CATEGORIES:
            counts = np.bincount(own.codes + 1, minlength=len(own.keys) + 1)[1:]
            common = counts >= max(least, table.min_cell, 1)
            named = zip(own.keys, own.values, common, strict=True)
            found[name] = {key: label for key, label, may in named if may and key not in keys}
    return found


QUERIES = (column_contents, column_traits, category_names)


async def variables(
    sites: Consortium, names: Sequence[str] | None, categorical: Collection[str] = ()
) -> dict[str, Variable]:
    """These columns, or all. Text, and the columns in `categorical`, come with their categories."""
    by_site = await sites.gather(column_contents, dict[str, Content])
    contents: dict[str, dict[ClientId, Content]] = {}
    spelled = {name_key(name): name for name in names or ()}
    for site, own in by_site.items():
        for name, content in own.items():
            contents.setdefault(spelled.setdefault(name_key(name), name), {})[site] = content
    chosen = {spelled.get(name_key(name), name) for name in categorical}
    names = list(contents if names is None else dict.fromkeys(names))
    for name in names:
        _check_contents(sites, name, contents.get(name, {}))
    text = {name for name in names if "text" in contents.get(name, {}).values()}
    counted = [name for name in names if name in text or name in chosen]
    traits = (await sites.sum(column_traits, names=names, counted=counted))["traits"].tolist()
    found = {}
    for name, (present, broken, large, above_one, infinite, distinct, crowded) in zip(
        names, traits, strict=True
    ):
        if infinite:
            raise InvalidInput(f"{name!r} has an infinite value. Mend it, or leave it empty.")
        found[name] = Variable(
            name=name,
            text=name in text,
            categorical=name in counted,
            present=present,
            whole=not broken,
            coded=not (broken or large),
            binary=not (broken or above_one),
            identifying=bool(
                crowded or (name not in chosen and distinct > max(_FEW, 0.8 * present))
            ),
        )
    return found | await with_categories(sites, [found[name] for name in counted])


async def with_categories(sites: Consortium, columns: Iterable[Variable]) -> dict[str, Variable]:
    """A site names a category that few of its rows have only if no site has named it."""
    wanted = {each.name: each for each in columns if not each.identifying}
    labels = {n: {"0": "0", "1": "1"} if each.binary else {} for n, each in wanted.items()}
    for least in dict.fromkeys((max(sites.min_cell, 1), 1)):
        if not (known := {n: list(labels[n]) for n, each in wanted.items() if not each.binary}):
            break
        named = await sites.gather(
            category_names, dict[str, dict[str, str]], known=known, least=least
        )
        for name in known:
            spellings = Counter(
                pair for own in named.values() for pair in own.get(name, {}).items()
            )
            for key, label in sorted(spellings, key=lambda pair: (-spellings[pair], pair)):
                labels[name].setdefault(key, label)
    for name, own in labels.items():
        values = Counter(map(value_key, own.values()))
        if twins := [repr(label) for label in own.values() if values[value_key(label)] > 1]:
            sites.warn(
                "codes-kept-apart", f"In {name!r}, {listed(twins)} are different codes.", name
            )
    return {
        name: structs.replace(each, categories=dict(sorted(labels[name].items(), key=_order)))
        for name, each in wanted.items()
    }


def named(column: Variable) -> dict[str, str]:
    """The categories of a column that a job cannot do without."""
    if column.categories is None or len(column.categories) > MAX_CATEGORIES:
        raise InvalidInput(
            f"{column.name!r} has too many different values for categories: over {MAX_CATEGORIES}, "
            "or nearly one for each row. Leave it out, or group its values."
        )
    return column.categories


def refuse_unnamed(name: str, rows: int) -> None:
    if rows:
        raise InvalidInput(
            f"{name!r} has a category that is too rare for any site's policy to name it. Have the "
            "sites merge it into another with `recode`, or leave the column out."
        )


def refuse_text(column: Variable, role: str) -> None:
    if column.text:
        raise InvalidInput(f"{column.name!r} holds text, and {role} must be numbers.")


def _order(category: tuple[str, str]) -> tuple[float, str]:
    return readings(category[0]).get(".", math.inf), category[0]


def _check_contents(sites: Consortium, name: str, contents: Mapping[ClientId, Content]) -> None:
    def having(content: Content) -> str:
        return listed(
            repr(site) for site in sites.names if contents.get(site, "nothing") == content
        )

    if having("text") and having("numbers"):
        raise InvalidInput(
            f"{name!r} holds text at {having('text')} and numbers at {having('numbers')}. Have "
            "the sites code it alike, or name it in categorical. The dtype category counts as text."
        )
    if having("nothing"):
        sites.warn("column-empty", f"{name!r} has no value at {having('nothing')}.", name)
