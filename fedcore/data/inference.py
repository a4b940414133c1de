"""What each column is: numbers, categories, free text, or nothing to learn from."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedcore.data import codes, identifiers
from fedcore.data.features import Category, Feature, Number, Words, words
from fedcore.data.normalizers import Normalization, fit_normalizer
from fedcore.data.statistics import Summary
from fedcore.data.tables.cells import Match, name_key, tidy
from fedcore.data.tables.column import Column
from fedcore.data.wording import listed

Masks: TypeAlias = Sequence[NDArray[np.bool_]]

_MOST_CATEGORIES = 256
_MOST_WORDS = 2000
_FEW = 20
_MEASURE = re.compile(r"-?\d[\d.,]*( \S{1,8}|[a-z]{1,3})")
_LONG_NUMBER = re.compile(r"\d{5}")
_IDENTIFIERS, _CONSTANT = "as identifiers", "as they never vary"


def holds_numbers(sites: Sequence[Column]) -> bool:
    """Whether a column is meant to be numeric, in which case any words in it are mistakes."""
    samples = [site.sample for site in sites]
    if sites[0].origin.match == "text" or _is_plainly_text(samples):
        return False
    if codes.named_as_codes(sites[0].name) and codes.repeated_twins(sites):
        return False
    if not (numeric := sum(int(site.has_number.sum()) for site in sites)):
        return False
    wordy = total(site.where(site.wordy).keys.counts() for site in sites if site.wordy.any())
    if not wordy:
        return True
    kinds = len({key for site in samples for key in site.keys.counts(site.has_number)})
    if kinds <= _FEW / 2 and min(wordy.values()) > 1:  # a scale such as 0, 1, 2, 3+
        return False
    return numeric >= 4 * wordy.total() or kinds >= 4 * len(wordy)


def _is_plainly_text(samples: Sequence[Column]) -> bool:
    """A quick test on a sample, which saves parsing a million identifiers as numbers."""
    has_number = any(site.has_number.any() for site in samples)
    return not has_number and len(identifiers.distinct_keys(samples)) > 5 * _FEW


def total(counts: Iterable[Counter[str]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for each in counts:
        summed.update(each)
    return summed


def pooled_summary(sites: Sequence[Column], training: Masks) -> Summary:
    pairs = zip(sites, training, strict=True)
    return Summary.pool(Summary.of(site.numbers[rows]) for site, rows in pairs)


def fit_features(
    columns: Mapping[str, Sequence[Column]],
    training: Masks,
    *,
    categorical: Collection[str],
    numeric: Collection[str],
    normalize: Normalization,
    grouped: bool,
    notes: list[str],
) -> list[Feature]:
    """A feature for each column that can teach something, fitted to the `training` rows alone."""
    fitted: list[tuple[Feature, Sequence[Column]]] = []
    unused: dict[str, list[Sequence[Column]]] = defaultdict(list)
    for key, sites in columns.items():
        if key in categorical:
            outcome = _fit_category(sites, training)
            if key in numeric:
                notes.append(f"{sites[0].name!r} is in `categorical`, which overrules `numeric`.")
        elif key in numeric:
            outcome = _fit_number(sites, training, normalize)
        else:
            outcome = _fit_unknown(sites, training, normalize, alone=len(columns) == 1)
        if isinstance(outcome, str):
            unused[outcome].append(sites)
        else:
            fitted.append((outcome, sites))
    notes += _describe(fitted)
    notes += _describe_codes([(f, s) for f, s in fitted if name_key(f.column) not in numeric])
    notes += _describe_unused(unused, grouped)
    return _in_order(fitted)


def _fit_unknown(
    sites: Sequence[Column], training: Masks, how: Normalization, *, alone: bool
) -> Feature | str:
    numeric = holds_numbers(sites)
    if identifiers.named_as_identifier(sites, numeric=numeric):
        return _IDENTIFIERS
    if not numeric:
        return _fit_text(sites, training)
    if identifiers.named_as_key(sites[0].name) and not any(
        (s.numbers % 1 > 0).any() for s in sites
    ):
        return _fit_category(sites, training)
    # A table's only input is kept, even if it looks like serial numbers.
    if not alone and identifiers.are_serial_numbers(sites):
        return _IDENTIFIERS
    return _fit_number(sites, training, how)


def _fit_number(sites: Sequence[Column], training: Masks, how: Normalization) -> Feature | str:
    summary = pooled_summary(sites, training)
    if not summary.count or not (summary.variance or summary.missing):
        return _CONSTANT
    normalizer = fit_normalizer(how, summary)
    return Number(sites[0].name, normalizer, summary.mean, flagged=summary.missing > 0)


def _fit_text(sites: Sequence[Column], training: Masks) -> Feature | str:
    samples = [site.sample for site in sites]
    unique = identifiers.is_unique(samples)
    distinct = identifiers.distinct_keys(samples if unique else sites)
    if unique or len(distinct) > 5 * _FEW:
        if sum(bool(_MEASURE.fullmatch(text)) for text in distinct) > 0.9 * len(distinct):
            site = next(site for site in samples if site.keys.filled.any())
            raise site.fault(
                int(site.keys.filled.argmax()),
                "is a number with a unit. Move the unit to the header, or list the column in "
                "`categorical` or `ignore`",
            )
        if _is_prose(distinct):
            return _fit_words(sites, training)
    if unique or identifiers.are_repeated_codes(distinct, sum(map(len, sites))):
        return _IDENTIFIERS
    return _fit_category(sites, training)


def _is_prose(texts: Collection[str]) -> bool:
    spaced = sum(" " in text or not text.isascii() for text in texts)
    return spaced > len(texts) / 2 and sum(len(words(text)) for text in texts) >= 2.5 * len(texts)


def _fit_words(sites: Sequence[Column], training: Masks) -> Feature | str:
    counts: Counter[str] = Counter()
    for text, rows in _training_counts(sites, training, "value").items():
        counts.update(dict.fromkeys(words(text), rows))
    # A long number in a remark is someone's record or telephone.
    counts = Counter({word: n for word, n in counts.items() if not _LONG_NUMBER.search(word)})
    vocabulary = _commonest(counts, _MOST_WORDS, at_least=2)
    return Words(sites[0].name, vocabulary) if vocabulary else _IDENTIFIERS


def _fit_category(sites: Sequence[Column], training: Masks) -> Feature | str:
    match = codes.match_of(sites)
    counts = _training_counts(sites, training, match)
    if len(counts) < 2:
        return _CONSTANT
    del counts[""]
    return Category(sites[0].name, _commonest(counts, _MOST_CATEGORIES, at_least=1), match)


def _training_counts(sites: Sequence[Column], training: Masks, match: Match) -> Counter[str]:
    pairs = zip(sites, training, strict=True)
    return total(site.keys_by(match).counts(rows) for site, rows in pairs)


def _commonest(counts: Counter[str], limit: int, *, at_least: int) -> tuple[str, ...]:
    ranked = sorted(counts, key=lambda value: (-counts[value], value))[:limit]
    return tuple(sorted(value for value in ranked if counts[value] >= at_least))


def _in_order(fitted: Sequence[tuple[Feature, Sequence[Column]]]) -> list[Feature]:
    """Sort features by content, so that neither moving columns nor dropping names changes a run."""
    ranks = [(f.fill, ()) if isinstance(f, Number) else (np.inf, f.values) for f, _ in fitted]
    counts = Counter(ranks)

    def place(n: int) -> tuple[tuple[float, tuple[str, ...]], bytes]:
        return ranks[n], _digest(*fitted[n]) if counts[ranks[n]] > 1 else b""

    return [fitted[n][0] for n in sorted(range(len(fitted)), key=place)]


def _digest(feature: Feature, sites: Sequence[Column]) -> bytes:
    digest = hashlib.blake2b()
    for site in sites:
        if isinstance(feature, Number):
            digest.update(np.where(np.isnan(site.numbers), np.inf, site.numbers).tobytes())
        else:
            digest.update("\0".join(site.keys.tolist()).encode())
    return digest.digest()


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


def _describe_codes(fitted: Sequence[tuple[Feature, Sequence[Column]]]) -> Iterator[str]:
    for feature, sites in fitted:
        if isinstance(feature, Category):
            yield from codes.describe(sites, feature.match)
            yield from _describe_cases(feature, sites)
        elif isinstance(feature, Number) and any(site.declared_codes for site in sites):
            yield (
                f"{feature.column!r} has the dtype category, but was read as numbers. If those are "
                "codes, list the column in `categorical`."
            )
        elif isinstance(feature, Number) and (found := codes.repeated_twins(sites)):
            yield (
                f"{feature.column!r} has one number in several spellings ({'/'.join(found[0])}). "
                "If those are different codes, list the column in `categorical`."
            )


def _describe_cases(feature: Category, sites: Sequence[Column]) -> Iterator[str]:
    """Case is mostly a slip, but "AA" and "Aa" are two genotypes."""
    spellings = defaultdict(set)
    for text in (tidy(text) for site in sites for text in site.texts.levels):
        spellings[text.casefold()].add(text)
    merged = ["/".join(sorted(each)) for each in spellings.values() if len(each) > 1]
    if merged and feature.match != "text":
        yield f"In {feature.column!r}, taken as one value each: {listed(sorted(merged))}."


def _describe_unused(unused: Mapping[str, list[Sequence[Column]]], grouped: bool) -> Iterator[str]:
    for why, columns in unused.items():
        fix = " To use one, list it in `numeric` or `categorical`." * (why == _IDENTIFIERS)
        yield f"Columns left out {why}: {listed(repr(sites[0].name) for sites in columns)}.{fix}"
    for sites in () if grouped else unused.get(_IDENTIFIERS, ()):
        if identifiers.repeated_share([site.sample for site in sites]) > 0.005:
            yield (
                f"Several rows have the same {sites[0].name!r}, and may fall on both sides of the "
                f'test split. To keep them together, set group="{sites[0].name}".'
            )
            return
