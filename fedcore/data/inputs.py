"""How whole examples become a model's inputs: rows of a table, images, or other arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data import limits
from fedcore.data.features import Feature
from fedcore.data.normalizers import Normalization, Normalizer, fit_normalizer
from fedcore.data.statistics import Summary
from fedcore.data.tables.cells import name_key
from fedcore.data.tables.column import Column
from fedcore.data.tables.matching import by_position
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput


class Columns(msgspec.Struct, frozen=True, omit_defaults=True, tag="columns"):
    features: tuple[Feature, ...]
    header: tuple[str, ...]
    """Every column of the training table in its order, for rows that come without names."""
    label: str
    options: TableOptions
    more_labels: tuple[str, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label, *self.more_labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(feature.names) for feature in self.features),)

    def match(self, table: Table) -> Table:
        """A new table under the training table's names. It may leave the labels out."""
        if not table.named or all(name.isdecimal() for name in self.header):
            if table.named and all(key.isdecimal() for key in table.columns):
                return self._complete(table)
            unlabelled = [name for name in self.header if name not in self.labels]
            names = unlabelled if len(table.columns) == len(unlabelled) else self.header
            return by_position(table, names, "the training table")
        return self._complete(table)

    def check_size(self, rows: int) -> None:
        if 4 * rows * self.shape[0] > limits.MAX_BYTES:
            widest = max(self.features, key=lambda feature: len(feature.names))
            raise InvalidInput(
                f"{rows:,} rows of {self.shape[0]:,} inputs would take more than 8 GiB. "
                f"Use fewer rows, or list wide columns such as {widest.column!r} in `ignore`."
            )

    def encode(self, columns: Mapping[str, Column], rows: int) -> NDArray[np.float32]:
        self.check_size(rows)
        out, start = np.zeros((rows, *self.shape), np.float32), 0
        for feature in self.features:
            end = start + len(feature.names)
            feature.encode(columns[name_key(feature.column)], out[:, start:end])
            start = end
        return out

    def _complete(self, table: Table) -> Table:
        lacking = [f.column for f in self.features if name_key(f.column) not in table.columns]
        if lacking:
            raise InvalidInput(
                f"{table.origin.source} lacks {listed(map(repr, lacking))}, which the model needs. "
                "Add each as a column, empty where its value is not known."
            )
        return table


class Arrays(msgspec.Struct, frozen=True, tag="arrays"):
    """Arrays that keep their values, apart from one common scale."""

    given: tuple[int, ...]
    """The shape of one example as it arrives."""
    shape: tuple[int, ...]
    channels_last: bool = False
    low: float = 0.0
    high: float = 1.0
    whole: bool = False
    """Whether values stay integers, as token numbers must."""

    @classmethod
    def fit_images(cls, sites: Sequence[NDArray[Any]], *, last: bool) -> Self:
        """Channels first, and values from 0 to 1. `last` says that they come last for certain."""
        given, sites = sites[0].shape[1:], [x for x in sites if len(x)]
        low, high = min(0, *(x.min() for x in sites)), max(1, *(x.max() for x in sites))
        high = 255 if sites[0].dtype == np.uint8 and high > 1 else high
        last = len(given) == 3 and (last or given[2] <= 4 < given[0])
        shape = (1, *given) if len(given) == 2 else (given[2], *given[:2]) if last else given
        return cls(given, shape, last, float(low), float(high))

    def encode(self, x: NDArray[Any]) -> NDArray[Any]:
        if self.whole:
            return x.astype(np.int64)
        if self.channels_last:
            x = np.moveaxis(x, -1, 1)
        out = x.astype(np.float32, order="C").reshape(len(x), *self.shape)
        out -= np.float32(self.low)
        out /= np.float32(self.high - self.low)
        return out


class Vectors(msgspec.Struct, frozen=True, tag="vectors"):
    """Rows of numbers, each place with its own normalizer and its own fill for NaN."""

    normalizers: tuple[Normalizer, ...]
    fills: tuple[float, ...]

    @classmethod
    def fit(cls, sites: Sequence[NDArray[Any]], normalize: Normalization) -> Self:
        places = range(sites[0].shape[1])
        pooled = [Summary.pool(Summary.of(x[:, place]) for x in sites) for place in places]
        return cls(
            tuple(fit_normalizer(normalize, summary) for summary in pooled),
            tuple(summary.mean for summary in pooled),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.fills),)

    @property
    def given(self) -> tuple[int, ...]:
        return self.shape

    def encode(self, x: NDArray[Any]) -> NDArray[Any]:
        out = np.empty(x.shape, np.float32)
        for place, (normalizer, fill) in enumerate(zip(self.normalizers, self.fills, strict=True)):
            out[:, place] = normalizer(np.where(np.isfinite(x[:, place]), x[:, place], fill))
        return out


Inputs: TypeAlias = Columns | Arrays | Vectors


def as_batch(examples: Any, given: tuple[int, ...], source: str) -> NDArray[Any]:
    """One example or several, as an array of examples of the `given` shape."""
    try:
        x = np.asarray(examples)
    except ValueError:
        raise InvalidInput(f"{source} must all have the shape {given}.") from None
    x = x[None] if x.shape == given else x
    if x.shape[1:] != given or x.dtype.kind not in "biuf":
        raise InvalidInput(
            f"{source} must be numbers in the shape {given} each, "
            f"not {x.dtype} in the shape {x.shape[1:]}."
        )
    return x
