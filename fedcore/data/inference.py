"""What each column is: numbers, categories, free text, or nothing to learn from."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedcore.data.features import Category, Feature, Number, Words, words
from fedcore.data.normalizers import Normalization, fit_normalizer
from fedcore.data.statistics import Summary
from fedcore.data.tables.table import Column
from fedcore.data.wording import listed

Masks: TypeAlias = Sequence[NDArray[np.bool_]]

_MOST_CATEGORIES = 256
_MOST_WORDS = 2000
_FEW = 20
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*|index|row([ _.]?(no|number))?|unnamed: 0|#)"
    r"|.*[a-z](Id|ID)"
)
_COUNTER_NAME = re.compile(r"\d+|.*(id|no|nr|num|number)\.?", re.IGNORECASE)
_MEASURE = re.compile(r"-?\d[\d.,]*( \S{1,8}|[a-z]{1,3})")
_IDENTIFIERS, _CONSTANT = "as identifiers", "as they never vary"


def holds_numbers(sites: Sequence[Column]) -> bool:
    """Whether a column is meant to be numeric, in which case any words in it are mistakes."""
    numeric = sum(int(site.has_number.sum()) for site in sites)
    wordy = Counter(
        key for site in sites if site.wordy.any() for key in compress(site.keys, site.wordy)
    )
    if not numeric or not wordy:
        return bool(numeric)
    kinds = len({key for site in sites for key in compress(site.keys, site.has_number)})
    if kinds <= _FEW / 2 and min(wordy.values()) > 1:  # a scale such as 0, 1, 2, 3+
        return False
    return numeric >= 4 * wordy.total() or kinds >= 4 * len(wordy)


def pooled_summary(sites: Sequence[Column], training: Masks) -> Summary:
    pairs = zip(sites, training, strict=True)
    return Summary.pool(Summary.of(site.numbers[rows]) for site, rows in pairs)


def fit_features(
    columns: Mapping[str, Sequence[Column]],
    training: Masks,
    categorical: Collection[str],
    normalize: Normalization,
    notes: list[str],
) -> list[Feature]:
    """A feature for each column that can teach something, fitted to the `training` rows alone."""
    fitted: list[tuple[Feature, Sequence[Column]]] = []
    unused = defaultdict(list)
    for key, sites in columns.items():
        if key in categorical:
            outcome = _fit_category(sites, training)
        elif holds_numbers(sites):
            outcome = _fit_number(sites, training, normalize)
        else:
            outcome = _fit_text(sites, training)
        if isinstance(outcome, str):
            unused[outcome].append(repr(sites[0].name))
        else:
            fitted.append((outcome, sites))
    notes += _describe(fitted)
    notes += [f"Columns left out {why}: {listed(names)}." for why, names in unused.items()]
    return [feature for feature, _ in sorted(fitted, key=lambda pair: _rank(*pair))]


def _fit_number(sites: Sequence[Column], training: Masks, how: Normalization) -> Feature | str:
    name = sites[0].name
    # A name such as "Body Mass Index" or "Lipid" is no identifier's, nor is a measured value.
    if _ID_NAME.fullmatch(name) and not any((site.numbers % 1 > 0).any() for site in sites):
        return _fit_text(sites, training, named_as_id=True)
    longest = max((site.numbers for site in sites), key=len)
    if _COUNTER_NAME.fullmatch(name) and len(longest) > _FEW and (np.diff(longest) == 1).all():
        return _IDENTIFIERS
    summary = pooled_summary(sites, training)
    if not summary.count or not (summary.variance or summary.missing):
        return _CONSTANT
    return Number(name, fit_normalizer(how, summary), summary.mean, flagged=summary.missing > 0)


def _fit_text(sites: Sequence[Column], training: Masks, named_as_id: bool = False) -> Feature | str:
    present = [key for site in sites for key in site.keys if key]
    distinct = set(present)
    # Sites often number their rows alike, so each is judged on its own.
    unique = sum(len(set(site.keys) - {""}) for site in sites) > 0.9 * len(present) > 0
    unique &= len(distinct) > 4
    if unique or len(distinct) > 5 * _FEW:
        if named_as_id or _ID_NAME.fullmatch(sites[0].name):
            return _IDENTIFIERS
        if sum(bool(_MEASURE.fullmatch(text)) for text in distinct) > 0.9 * len(distinct):
            site = next(site for site in sites if any(site.keys))
            raise site.fault(
                site.keys.index(present[0]),
                "is a number with a unit. Move the unit to the header, or list the column in "
                "`categorical` or `ignore`",
            )
        if _is_prose(distinct):
            counts = Counter(chain.from_iterable(map(words, _training_keys(sites, training))))
            vocabulary = _commonest(counts, _MOST_WORDS, at_least=2)
            return Words(sites[0].name, vocabulary) if vocabulary else _IDENTIFIERS
    return _IDENTIFIERS if unique else _fit_category(sites, training)


def _is_prose(texts: Collection[str]) -> bool:
    spaced = sum(" " in text or not text.isascii() for text in texts)
    return spaced > len(texts) / 2 and sum(len(words(text)) for text in texts) >= 2.5 * len(texts)


def _fit_category(sites: Sequence[Column], training: Masks) -> Feature | str:
    counts = Counter(_training_keys(sites, training))
    if len(counts) < 2:
        return _CONSTANT
    del counts[""]
    return Category(sites[0].name, _commonest(counts, _MOST_CATEGORIES, at_least=1))


def _training_keys(sites: Sequence[Column], training: Masks) -> list[str]:
    pairs = zip(sites, training, strict=True)
    return [key for site, rows in pairs for key in compress(site.keys, rows)]


def _commonest(counts: Counter[str], limit: int, *, at_least: int) -> tuple[str, ...]:
    ranked = sorted(counts, key=lambda value: (-counts[value], value))[:limit]
    return tuple(sorted(value for value in ranked if counts[value] >= at_least))


def _rank(feature: Feature, sites: Sequence[Column]) -> tuple[float, tuple[str, ...], bytes]:
    """An order by content, so that neither moving columns nor dropping names changes a run."""
    digest = hashlib.blake2b()
    if isinstance(feature, Number):
        for site in sites:
            digest.update(np.nan_to_num(site.numbers, nan=np.inf).tobytes())
        return feature.fill, (), digest.digest()
    for site in sites:
        digest.update("\0".join(site.keys).encode())
    return np.inf, feature.values, digest.digest()


def _describe(fitted: Sequence[tuple[Feature, Sequence[Column]]]) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for feature, sites in fitted:
        name = repr(feature.column)
        if isinstance(feature, Number):
            groups["Read as numbers or dates"].append(name)
            if gaps := sum(int(np.isnan(site.numbers).sum()) for site in sites):
                groups["Missing or infinite values, filled with the mean"].append(
                    f"{gaps} in {name}"
                )
        elif isinstance(feature, Category):
            groups["Read as categories"].append(f"{name} ({len(feature.values)})")
        else:
            groups["Read as free text"].append(f"{name} ({len(feature.values):,} words)")
    return [f"{what}: {listed(names, limit=14)}." for what, names in groups.items()]
