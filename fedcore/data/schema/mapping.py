"""From a site's own table to the columns that a model was built for."""

import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from fedcore.data.codes import match_among, twins
from fedcore.data.inputs import Columns
from fedcore.data.normalizers import ZScore
from fedcore.data.tables.cells import Match, as_text, key_of, name_key
from fedcore.data.tables.column import Column
from fedcore.data.tables.conversion import as_texts
from fedcore.data.tables.matching import by_position, choices, find_column, key_in
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import counted, listed
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.settings.checks import did_you_mean, number

MAPPED_VERSION = 2
"""That of a `Preprocessing` whose inputs are `MappedColumns`."""

_DEVIATIONS_IN_RANGE = 6


class ColumnRule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a site gets one column from its own table. The steps are in the order of the fields."""

    source: str | int | None = field(default=None, name="from")
    """The site's name for the column, or its number from 1."""
    recode: dict[str, str | bool | int | float] = {}
    """The site's values, each with the value that it stands for; "" is a missing one."""
    multiply: float = 1.0
    add: float = 0.0
    absent: bool = False
    """The site does not record it, so it is missing in every row."""

    def __post_init__(self) -> None:
        number("add", self.add)
        if number("multiply", self.multiply) == 0:
            raise InvalidInput("multiply cannot be 0. To leave a column out, set absent = true.")
        if self.absent and (self.source is not None or self.recode or self.converts):
            raise InvalidInput("An absent column takes no other setting. Remove one or the other.")
        match: Match = "code" if twins(self.recode) else "value"
        if len({key_of(value, match) for value in self.recode}) < len(self.recode):
            raise InvalidInput("recode lists a value twice, in two spellings. Keep one.")

    @property
    def converts(self) -> bool:
        return (self.multiply, self.add) != (1, 0)

    def apply(self, column: Column) -> Column:
        if self.recode:
            column = _recoded(column, self.recode)
        if self.converts:
            column = _with_numbers(column, column.numbers * self.multiply + self.add)
        return column


class ColumnMap(Struct, frozen=True, kw_only=True, omit_defaults=True):
    rules: dict[str, ColumnRule] = {}
    """By the name that the column is to have."""
    withheld: tuple[str | int, ...] = ()
    """Columns that are never read, by the site's name or number, or by that of their rule."""

    def apply(self, table: Table) -> Table:
        """The table with the rules applied, and without what is withheld or absent."""
        hidden = self._hidden(table)
        columns = {key: column for key, column in table.columns.items() if key not in hidden}
        made = {}
        for name, rule in self.rules.items():
            source = key_in(table, name if rule.source is None else rule.source)
            if source is not None and not rule.absent and source not in hidden:
                made[name_key(name)] = replace(rule.apply(table.columns[source]), name=name)
            for gone in (source, name_key(name)):
                columns.pop(gone or "", None)
        return replace(table, columns=columns | made)

    def check_sources(self, table: Table, *, optional: Collection[str] = ()) -> None:
        """Refuse a rule whose column the table lacks, unless the rule's name is `optional`."""
        for name, rule in self.rules.items():
            if rule.source is not None and name_key(name) not in map(name_key, optional):
                find_column(table, rule.source, f"columns.{name}.from")

    def left_out(self, table: Table) -> set[str]:
        """The keys of the columns that `apply` does not give, on purpose."""
        hidden = self._hidden(table)
        named = {name_key(str(name)) for name in self.withheld}
        rules = {name_key(name): rule for name, rule in self.rules.items()}
        unfilled = {
            key
            for key, rule in rules.items()
            if rule.absent or key_in(table, rule.source or key) in hidden
        }
        return named | unfilled | (hidden - rules.keys())

    def _hidden(self, table: Table) -> set[str]:
        named = {name_key(str(name)) for name in self.withheld}
        sources = (rule.source for name, rule in self.rules.items() if name_key(name) in named)
        found = (key_in(table, each) for each in (*self.withheld, *sources) if each is not None)
        return {key for key in found if key is not None}


class MappedColumns(Columns, frozen=True, tag="mapped-columns"):
    """Columns that a table reaches through a site's map, with the ranges of their numbers."""

    column_map: ColumnMap = ColumnMap()
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """A number outside its column's range counts as missing."""

    def __post_init__(self) -> None:
        known = {name_key(name) for name in self.header}
        for name in self.column_map.rules:
            if name_key(name) not in known:
                fix = did_you_mean(name, self.header) or f" It has {listed(self.header, 30)}."
                raise InvalidInput(f"columns: the run has no column {name!r}.{fix}")

    def match(self, table: Table) -> Table:
        matched, _ = self.translate(table, notes := list[str]())
        for note in notes:
            warnings.warn(FedcoreWarning(note, "outside-range"), stacklevel=4)
        return matched

    def translate(self, table: Table, notes: list[str]) -> tuple[Table, set[str]]:
        """The table under the run's names, and the keys of the columns left empty on purpose."""
        self.column_map.check_sources(table, optional=self.labels)  # A prediction needs no label.
        by_name = table.named and not all(name.isdecimal() for name in self.header)
        column_map = self.column_map if by_name else self._by_position(table)
        left_out = column_map.left_out(table)
        columns = dict(column_map.apply(table).columns)
        for name in (*(feature.column for feature in self.features), *self.labels):
            if (key := name_key(name)) in left_out:
                columns[key] = Column(name, np.full(len(table), np.nan), table.origin)
            elif key in columns and name in self.ranges:
                columns[key] = _within(columns[key], *self.ranges[name], notes)
        _refuse_lacking(table, [f.column for f in self.features], columns)
        return replace(table, columns=columns, named=True), left_out

    def _by_position(self, table: Table) -> ColumnMap:
        """The columns that no rule claims go, in their order, to the names that none places."""
        given = {name_key(name): rule for name, rule in self.column_map.rules.items()}
        rules = {name: given.get(name_key(name), ColumnRule()) for name in self.header}
        claimed = {key_in(table, r.source) for r in rules.values() if r.source is not None}
        free = {key: column for key, column in table.columns.items() if key not in claimed}
        names = [name for name, rule in rules.items() if rule.source is None and not rule.absent]
        if len(free) == len(unlabelled := [name for name in names if name not in self.labels]):
            rules |= {name: ColumnRule(absent=True) for name in names if name in self.labels}
            names = unlabelled
        if names:
            by_position(replace(table, columns=free), names, "the run")
        for name, key in zip(names, free, strict=False):
            rules[name] = replace(rules[name], source=key)
        return replace(self.column_map, rules=rules)


def scale_of_range(low: float, high: float) -> ZScore:
    return ZScore((low + high) / 2, (high - low) / _DEVIATIONS_IN_RANGE)


def _recoded(column: Column, recode: Mapping[str, object]) -> Column:
    texts = column.texts
    match = "code" if twins(recode) else match_among([texts.levels], column.name)
    meanings = {key_of(old, match): as_text(new) for old, new in recode.items()}
    filled = texts.counts(column.keys.filled)
    levels = [meanings.get(key_of(t, match), t if t in filled else "") for t in texts.levels]
    # The file's own values for "missing" no longer apply: a 0 that a rule gives is a value.
    origin = replace(column.origin, options=replace(column.origin.options, missing=()))
    return Column(column.name, as_texts(levels).take(texts.codes), origin)


def _with_numbers(column: Column, values: np.ndarray) -> Column:
    return Column(column.name, values, replace(column.origin, options=TableOptions()))


def _within(column: Column, low: float, high: float, notes: list[str]) -> Column:
    values = column.numbers
    outside = (values < low) | (values > high)
    if not outside.any():
        return column
    first = int(outside.argmax())
    notes.append(
        f"{column.name!r} has {counted(int(outside.sum()), 'value')} of {len(values):,} outside "
        f"its range of {low:g} to {high:g}, such as {values[first]:g} "
        f"({column.origin.place(first)}). Each counts as missing. If the unit differs, convert "
        "it with `multiply` and `add` under [data.columns]."
    )
    return _with_numbers(column, np.where(outside, np.nan, values))


def _refuse_lacking(table: Table, names: Sequence[str], present: Collection[str]) -> None:
    if lacking := [repr(name) for name in names if name_key(name) not in present]:
        raise InvalidInput(
            f"{table.origin.source} lacks {listed(lacking)}, which the model needs. Under "
            f"[data.columns], say where each is with `from`, or set absent = true. {choices(table)}"
        )
