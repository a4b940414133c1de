"""How a query's arguments travel, and how its answer becomes 64-bit words that add up exactly.

An integer is one word. A float is a fixed-point number of 288 bits, cut into six words of 48 bits
with the units 2**96 down to 2**-144. A sum therefore has the same bits in any order of sites, and
with or without the masks of secure aggregation. An answer's arrays follow each other in the order
of their names, and an array of floats has all its first words, then all its second, and so on.

Arguments are MessagePack, in which extension 1 is an array as its dtype, shape and bytes.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from fedcore.errors import InvalidInput

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Sums: TypeAlias = dict[str, NDArray[Any]]

_LIMB_BITS = 48
"""The other bits of a word are room for the sum of `MAX_SITES`."""
_LIMB_UNITS = [2.0 ** (_LIMB_BITS * place) for place in (2, 1, 0, -1, -2, -3)]
_LARGEST = 2.0 ** (_LIMB_BITS * 3)
MAX_SITES = 1 << (63 - _LIMB_BITS)
_ARRAY = 1


def pack(value: Any) -> bytes:
    """Plain values and arrays of numbers. A struct comes back as a dict."""
    return msgpack.encode(value, enc_hook=_packed_array)


def unpack(packed: bytes) -> Any:
    return msgpack.decode(packed, ext_hook=_unpacked_array)


def as_sums(answer: Mapping[str, Any]) -> Sums:
    """Each entry as an array of int64 or of float64."""
    if not isinstance(answer, Mapping):
        raise InvalidInput(f"A query to sum must return a dict, not a {type(answer).__name__}.")
    arrays = {name: np.asarray(answer[name]) for name in sorted(answer)}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InvalidInput(f"{name!r} cannot be summed. Return numbers, or arrays of them.")
    return {
        name: array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
        for name, array in arrays.items()
    }


def word_count(sums: Sums) -> int:
    return sum(map(_words_of, sums.values()))


def to_words(sums: Sums) -> Integers:
    parts = [np.zeros(0, np.int64)]
    for name, array in sums.items():
        if array.dtype.kind != "f":
            parts.append(array.ravel())
            continue
        if not (np.abs(rest := array.ravel()) < _LARGEST).all():
            raise InvalidInput(
                f"The sum {name!r} is NaN or beyond {_LARGEST:.0e}. Leave out missing values, "
                "and give very large numbers in a larger unit."
            )
        for unit in _LIMB_UNITS:
            parts.append((limb := np.trunc(rest / unit)).astype(np.int64))
            rest = rest - limb * unit
    return np.concatenate(parts)


def from_words(words: Integers, like: Sums) -> Sums:
    sums, start = {}, 0
    for name, array in like.items():
        own = words[start : (start := start + _words_of(array))]
        if array.dtype.kind == "f":
            limbs = zip(own.reshape(len(_LIMB_UNITS), -1), _LIMB_UNITS, strict=True)
            sums[name] = np.sum([limb * unit for limb, unit in limbs], 0).reshape(array.shape)
        else:
            sums[name] = own.reshape(array.shape).copy()
    return sums


def decimal(multiples: NDArray[Any], power: int) -> Floats:
    """Multiples of a power of ten, each the very float that its decimal spelling gives."""
    values: Floats = multiples * 10.0**power if power >= 0 else multiples / 10.0**-power
    return values


def _words_of(array: NDArray[Any]) -> int:
    return array.size * (len(_LIMB_UNITS) if array.dtype.kind == "f" else 1)


def _packed_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack.Ext(_ARRAY, msgpack.encode((value.dtype.str, value.shape, value.tobytes())))
    raise InvalidInput(
        f"A {type(value).__name__} cannot travel between a study and its sites. Use numbers, "
        "text, lists, dicts and NumPy arrays of numbers."
    )


def _unpacked_array(code: int, data: memoryview) -> NDArray[Any]:
    dtype, shape, raw = msgpack.decode(data, type=tuple[str, tuple[int, ...], bytes])
    if code != _ARRAY or np.dtype(dtype).kind not in "biuf":
        raise InvalidInput(f"An array of {dtype!r:.20} cannot be part of a study.")
    return np.frombuffer(raw, dtype).reshape(shape)
