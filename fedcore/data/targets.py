"""The label: classes or a quantity, to a tensor and back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data.inference import Masks, holds_numbers, pooled_summary
from fedcore.data.normalizers import ZScore
from fedcore.data.tables.cells import as_text, readings, tidy, value_key
from fedcore.data.tables.table import Column
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

Task: TypeAlias = Literal["classification", "regression"]
ClassMap: TypeAlias = Mapping[str, Iterable[str | float]]

_FEW = 20


class Classes(msgspec.Struct, frozen=True, tag="classes"):
    names: tuple[str, ...]
    numbers: dict[str, int]
    """The class of each value that the label column may hold."""

    def encode(self, column: Column) -> NDArray[Any]:
        found = np.array([self.numbers.get(key, -1) for key in column.keys], np.int64)
        if (found < 0).any():
            problem = f"is in none of the classes {listed(self.names)}. Add it to `classes`"
            raise column.fault(int(found.argmin()), problem)
        return found

    def decode(self, outputs: NDArray[np.float64]) -> list[str]:
        return [self.names[number] for number in outputs.argmax(axis=1)]


class Quantity(msgspec.Struct, frozen=True, tag="quantity"):
    """A number to predict. The model sees its z-score, so one learning rate suits any unit."""

    scale: ZScore

    def encode(self, column: Column) -> NDArray[Any]:
        return self.scale(column.numbers).astype(np.float32)[:, None]

    def decode(self, outputs: NDArray[np.float64]) -> list[float]:
        return [float(z * self.scale.deviation + self.scale.mean) for z in outputs[:, 0]]


def labelled_rows(sites: Sequence[Column], task: Task | None) -> list[NDArray[np.bool_]]:
    if task == "regression" or (task is None and holds_numbers(sites)):
        return [~np.isnan(site.numbers) for site in sites]
    return [np.array([bool(key) for key in site.keys], bool) for site in sites]


def infer_task(sites: Sequence[Column]) -> Task:
    """Text, a few whole numbers, or class numbers from 0 or 1 with no gap mean classification."""
    rows = sum(len(site.cells) for site in sites)
    if not holds_numbers(sites):
        distinct = len({key for site in sites for key in site.keys})
        if distinct > max(_FEW, rows / 2):
            raise InvalidInput(
                f"The label {sites[0].name!r} has {distinct:,} different texts in {rows:,} rows, "
                'too many for classes. Choose another column, or set task="classification".'
            )
        return "classification"
    values = np.unique(np.concatenate([site.numbers for site in sites]))
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    few = len(values) <= min(_FEW, max(2, rows / 2))
    enough_rows = len(values) <= (rows / 5 if len(values) > _FEW else rows - 1)
    whole = not (values % 1).any()
    return "classification" if whole and (few or (numbered and enough_rows)) else "regression"


def spellings(sites: Sequence[Column], notes: list[str]) -> dict[str, str]:
    """The usual spelling of each value of a column, with numbers first and in their order."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        for (key, text), count in Counter(zip(site.keys, site.texts, strict=True)).items():
            seen[key][tidy(text)] += count
    numbers = {key: found["."] for key in seen if "." in (found := readings(key))}
    if merged := ["/".join(seen[key]) for key in seen if len(seen[key]) > 1 and key not in numbers]:
        notes.append(f"In {sites[0].name!r}, taken as one value each: {listed(merged)}.")
    return {
        key: key if key in numbers else seen[key].most_common(1)[0][0]
        for key in sorted(seen, key=lambda key: (numbers.get(key, np.inf), key))
    }


def fit_classes(sites: Sequence[Column], classes: ClassMap | None, notes: list[str]) -> Classes:
    if classes is None:
        names = spellings(sites, notes)
        counts = Counter(key for site in sites for key in site.keys)
        if lone := [repr(names[key]) for key in names if counts[key] == 1]:
            notes.append(f"Classes of a single row, which may be slips: {listed(lone)}.")
        fitted = Classes(tuple(names.values()), {key: n for n, key in enumerate(names)})
    else:
        fitted = Classes(tuple(classes), {})
        for number, values in enumerate(classes.values()):
            for value in [values] if isinstance(values, str | int | float) else values:
                if fitted.numbers.setdefault(value_key(as_text(value)), number) != number:
                    raise InvalidInput(f"`classes` lists {value!r} twice. Give it to one class.")
    if len(fitted.names) < 2:
        raise InvalidInput(
            f"The label {sites[0].name!r} is always {listed(fitted.names)}, so there is nothing "
            "to learn. Choose another column, or add rows of another class."
        )
    return fitted


def fit_quantity(sites: Sequence[Column], training: Masks) -> Quantity:
    return Quantity(ZScore.fit(pooled_summary(sites, training)))
