"""The label: classes, a quantity or several columns, to a tensor and back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data import codes
from fedcore.data.inference import Masks, holds_numbers, pooled_summary, total
from fedcore.data.normalizers import ZScore
from fedcore.data.tables.cells import DIGITS, Match, as_text, code_key, key_of, readings, tidy
from fedcore.data.tables.column import Column
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

Task: TypeAlias = Literal["classification", "regression"]
ClassMap: TypeAlias = Mapping[str, Iterable[str | float]]

_FEW = 20
_FLAGS = {"0": [0], "1": [1]}


class Classes(msgspec.Struct, frozen=True, omit_defaults=True, tag="classes"):
    names: tuple[str, ...]
    numbers: dict[str, int]
    """The class of each value that the label column may hold."""
    match: Match = "value"

    def encode(self, column: Column) -> NDArray[Any]:
        found = column.keys_by(self.match).numbered(self.numbers)
        if (found < 0).any():
            problem = f"is in none of the classes {listed(self.names)}. Add it to `classes`"
            raise column.fault(int(found.argmin()), problem)
        return found

    def decode(self, outputs: NDArray[np.float64]) -> list[str]:
        return [self.names[number] for number in outputs.argmax(axis=1)]


class Quantity(msgspec.Struct, frozen=True, tag="quantity"):
    """A number to predict. The model sees its z-score, so one learning rate suits any unit."""

    scale: ZScore

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def encode(self, column: Column) -> NDArray[Any]:
        return self.scale(column.numbers).astype(np.float32)[:, None]

    def decode(self, outputs: NDArray[np.float64]) -> list[float]:
        return [float(z * self.scale.deviation + self.scale.mean) for z in outputs[:, 0]]


class LabelColumns(msgspec.Struct, frozen=True, tag="label-columns"):
    """One output for each of several columns, which all have two classes or are all quantities."""

    columns: tuple[str, ...]
    targets: tuple[Classes | Quantity, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns if isinstance(self.targets[0], Classes) else ()

    def encode(self, *columns: Column) -> NDArray[Any]:
        pairs = zip(self.targets, columns, strict=True)
        return np.column_stack([each.encode(column) for each, column in pairs]).astype(np.float32)

    def decode(self, outputs: NDArray[np.float64]) -> list[dict[str, Any]]:
        """An output is the log-odds of its column's second class."""
        found = [
            each.decode(np.column_stack([-own, own] if each.names else [own]))
            for each, own in zip(self.targets, outputs.T, strict=True)
        ]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*found, strict=True)]


Target: TypeAlias = Classes | Quantity | LabelColumns


def labelled_rows(sites: Sequence[Column], task: Task | None) -> list[NDArray[np.bool_]]:
    if task == "regression" or (task is None and holds_numbers(sites)):
        return [~np.isnan(site.numbers) for site in sites]
    return [site.keys.filled for site in sites]


def infer_task(labels: Sequence[Sequence[Column]]) -> Task:
    """Several columns are quantities if all are numeric, and one has more than two values."""
    if len(labels) == 1:
        return _infer_task(labels[0])
    if not all(map(holds_numbers, labels)):
        return "classification"
    two = all(len(values := _values(sites)) <= 2 and not (values % 1).any() for sites in labels)
    return "classification" if two else "regression"


def _infer_task(sites: Sequence[Column]) -> Task:
    """Text, a few whole numbers, or class numbers from 0 or 1 with no gap mean classification."""
    rows = sum(map(len, sites))
    if not holds_numbers(sites):
        distinct = len({key for site in sites for key in site.keys.levels})
        if distinct > max(_FEW, rows / 2):
            raise InvalidInput(
                f"The label {sites[0].name!r} has {distinct:,} different texts in {rows:,} rows, "
                'too many for classes. Choose another column, or set task="classification".'
            )
        return "classification"
    values = _values(sites)
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    few = len(values) <= min(_FEW, max(2, rows / 2))
    enough_rows = len(values) <= (rows / 5 if len(values) > _FEW else rows - 1)
    if (values % 1).any():
        return "classification" if few and codes.repeated_twins(sites) else "regression"
    return "classification" if few or (numbered and enough_rows) else "regression"


def _values(sites: Sequence[Column]) -> NDArray[np.float64]:
    return np.unique(np.concatenate([site.numbers for site in sites]))


def spellings(sites: Sequence[Column], match: Match, notes: list[str]) -> dict[str, str]:
    """The usual spelling of each value of a column, with numbers first and in their order."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        texts, keys = site.texts, site.keys_by(match)
        key_numbers = np.empty(len(texts.levels), np.int64)
        key_numbers[texts.codes] = keys.codes
        for (text, count), number in zip(texts.counts().items(), key_numbers, strict=True):
            seen[keys.levels[number]][text if match == "text" else tidy(text)] += count
    numbers = {key: found["."] for key in seen if "." in (found := readings(key))}
    several = [key for key in seen if len(seen[key]) > 1 and key and key not in numbers]
    if merged := ["/".join(seen[key]) for key in several]:
        notes.append(f"In {sites[0].name!r}, taken as one value each: {listed(merged)}.")
    notes += codes.describe(sites, match)

    def spelled(key: str) -> str:
        usual = seen[key].most_common(1)[0][0]
        if key not in numbers:
            return usual
        return code_key(usual) if DIGITS.fullmatch(usual) and codes.has_leading_zero(usual) else key

    return {key: spelled(key) for key in sorted(seen, key=lambda k: (numbers.get(k, np.inf), k))}


def fit_classes(
    labels: Sequence[Sequence[Column]], classes: ClassMap | None, notes: list[str]
) -> Classes | LabelColumns:
    if len(labels) == 1:
        return _fit_classes(labels[0], classes, notes)
    targets = []
    for sites in labels:
        # A rare finding may be 0 in every row.
        flags = classes is None and all({"0", "1"} >= set(site.keys.levels) for site in sites)
        targets.append(fitted := _fit_classes(sites, _FLAGS if flags else classes, notes))
        if len(fitted.names) > 2:
            raise InvalidInput(
                f"The label {sites[0].name!r} has the classes {listed(fitted.names)}, but each of "
                "several label columns must have two, or else all must be numbers. Merge them "
                "with `classes`, or train a model for each column."
            )
    return LabelColumns(tuple(sites[0].name for sites in labels), tuple(targets))


def _fit_classes(sites: Sequence[Column], classes: ClassMap | None, notes: list[str]) -> Classes:
    match = codes.match_of(sites)
    if classes is None:
        names = spellings(sites, match, notes)
        counts = total(site.keys_by(match).counts() for site in sites)
        if lone := [repr(names[key]) for key in names if counts[key] == 1]:
            notes.append(f"Classes of a single row, which may be slips: {listed(lone)}.")
        fitted = Classes(tuple(names.values()), {key: n for n, key in enumerate(names)}, match)
    else:
        fitted = listed_classes(classes, match)
    if len(fitted.names) < 2:
        raise InvalidInput(
            f"The label {sites[0].name!r} is always {listed(fitted.names)}, so there is nothing "
            "to learn. Choose another column, or add rows of another class."
        )
    return fitted


def listed_classes(classes: ClassMap, match: Match = "value") -> Classes:
    """`match` is that of the label's column, and the listed values may make it stricter."""
    texts = [
        (number, value, value if match == "text" and isinstance(value, str) else as_text(value))
        for number, values in enumerate(classes.values())
        for value in ([values] if isinstance(values, str | int | float) else values)
    ]
    if match == "value" and codes.twins(text for _, _, text in texts):
        match = "code"
    numbers: dict[str, int] = {}
    for number, value, text in texts:
        if numbers.setdefault(key_of(text, match), number) != number:
            raise InvalidInput(f"`classes` lists {value!r} twice. Give it to one class.")
    return Classes(tuple(classes), numbers, match)


def fit_quantities(labels: Sequence[Sequence[Column]], training: Masks) -> Quantity | LabelColumns:
    targets = tuple(Quantity(ZScore.fit(pooled_summary(sites, training))) for sites in labels)
    names = tuple(sites[0].name for sites in labels)
    return targets[0] if len(targets) == 1 else LabelColumns(names, targets)
