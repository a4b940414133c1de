"""A table's columns, types, categories and plausible ranges, without any of its rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from fedcore.data.codes import match_among
from fedcore.data.features import Category, Feature, Number
from fedcore.data.normalizers import ZScore
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.mapping import MAPPED_VERSION, MappedColumns, scale_of_range
from fedcore.data.tables.cells import MISSING, Match, as_text, key_of, name_key
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import Classes, Quantity
from fedcore.errors import InvalidInput, NewerFormat
from fedcore.settings.checks import did_you_mean, number

FORMAT = 1
MAX_INPUTS = 100_000


class SchemaColumn(Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: Literal["number", "category"] | None = None
    """By default, a column is a category if it lists any."""
    categories: tuple[str | bool | int | float, ...] = ()
    range: tuple[float, float] | None = None
    unit: str = ""
    """For the people who prepare the sites' tables."""
    mean: float | None = None
    std: float | None = None
    """With `mean`, a known scale, which no site is then asked for."""

    def __post_init__(self) -> None:
        if self.type == "category" or (self.type is None and self.categories):
            self._check_categories()
            return
        if self.categories:
            raise InvalidInput('A number has no categories. Remove them, or set type = "category".')
        if self.range is not None:
            number("The end of range", self.range[1], above=number("range", self.range[0]))
        if (self.mean is None) != (self.std is None):
            raise InvalidInput("Give both mean and std, or neither.")
        if self.mean is not None:
            number("mean", self.mean)
            number("std", self.std, above=0)

    @property
    def keys(self) -> tuple[str, ...]:
        match = self.match
        return tuple(key_of(as_text(each), match) for each in self.categories)

    @property
    def match(self) -> Match:
        return match_among([list(map(as_text, self.categories))])

    @property
    def prior(self) -> ZScore | None:
        """The scale that the schema itself gives: the stated one, or else one from the range."""
        if self.mean is not None and self.std is not None:
            return ZScore(self.mean, self.std)
        return None if self.range is None else scale_of_range(*self.range)

    def _check_categories(self) -> None:
        if (self.range, self.mean, self.std) != (None, None, None):
            raise InvalidInput("A category has no range, mean or std. Remove them.")
        if len(self.categories) < 2:
            raise InvalidInput('List at least two categories, as in categories = ["no", "yes"].')
        counts = Counter(self.keys)
        for category, key in zip(self.categories, self.keys, strict=True):
            if key in MISSING:
                raise InvalidInput(f"The category {category!r} means a missing value. Rename it.")
            if counts[key] > 1:
                raise InvalidInput(f"The category {category!r} is listed twice. Keep one.")


class Schema(Struct, frozen=True, kw_only=True):
    """The inputs are in the order of `columns`, as are the columns of a table with no header."""

    format: int = FORMAT
    label: str
    columns: dict[str, SchemaColumn]

    def __post_init__(self) -> None:
        if self.format > FORMAT:
            raise NewerFormat(f"The schema has format {self.format}. Upgrade fedcore to read it.")
        if self.label not in self.columns:
            fix = did_you_mean(self.label, self.columns) or " Add it under [columns]."
            raise InvalidInput(f"The label {self.label!r} is not one of the columns.{fix}")
        if len(self.columns) < 2:
            raise InvalidInput("There is no column to learn from besides the label. Add some.")
        counts = Counter(map(name_key, self.columns))
        for name in self.columns:
            if not name_key(name) or counts[name_key(name)] > 1:
                raise InvalidInput(f"The name {name!r} is empty, or names two columns. Change it.")
        if sum(len(column.categories) or 2 for column in self.columns.values()) > MAX_INPUTS:
            raise InvalidInput(f"The columns make more than {MAX_INPUTS:,} inputs. Use fewer.")

    @property
    def numbers(self) -> list[str]:
        return [name for name, column in self.columns.items() if not column.categories]

    @property
    def unscaled(self) -> list[str]:
        """The numbers whose scale is not stated."""
        return [name for name in self.numbers if self.columns[name].mean is None]

    def preprocessing(self, scales: Mapping[str, ZScore] = {}) -> Preprocessing:
        """A number that is not in `scales` has its `prior`, or else stays as it is.

        Every number has an input that says whether it is missing, so the model's shape follows
        from the schema alone.
        """

        def scale(name: str) -> ZScore:
            return scales.get(name) or self.columns[name].prior or ZScore()

        def feature(name: str) -> Feature:
            if keys := self.columns[name].keys:
                return Category(name, keys, self.columns[name].match)
            return Number(name, scale(name), scale(name).mean, flagged=True)

        label = self.columns[self.label]
        classes = Classes(
            tuple(map(as_text, label.categories)),
            {key: n for n, key in enumerate(label.keys)},
            label.match,
        )
        inputs = MappedColumns(
            tuple(feature(name) for name in self.columns if name != self.label),
            tuple(self.columns),
            self.label,
            TableOptions(),
            ranges={name: c.range for name, c in self.columns.items() if c.range is not None},
        )
        target = classes if label.categories else Quantity(scale(self.label))
        return Preprocessing(version=MAPPED_VERSION, inputs=inputs, target=target)

    def scales_in(self, preprocessing: Preprocessing) -> dict[str, ZScore] | None:
        """The scales with which this schema gives `preprocessing`; None if there are none."""
        inputs, target = preprocessing.inputs, preprocessing.target
        found = {self.label: target.scale} if isinstance(target, Quantity) else {}
        for feature in inputs.features if isinstance(inputs, MappedColumns) else ():
            if isinstance(feature, Number) and isinstance(feature.normalizer, ZScore):
                found[feature.column] = feature.normalizer
        scales = {name: found[name] for name in self.unscaled if name in found}
        return scales if self.preprocessing(scales) == preprocessing else None
