"""Shamir's sharing of 32-byte secrets: `threshold` shares give the secret, and fewer nothing."""

import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

from fedcore.privacy.primitives import KEY_BYTES

PRIME = 2**256 + 297
"""The first prime above every secret."""
SHARE_BYTES = KEY_BYTES + 1


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """A share for each holder. Holders count from 1, since the secret lies at 0."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))

    def at(holder: int) -> int:
        value = 0
        for coefficient in coefficients:
            value = value * holder + coefficient
        return value % PRIME

    return {holder: at(holder).to_bytes(SHARE_BYTES) for holder in holders}


def join(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from enough true shares. Any others give bytes that mean nothing."""
    factors = _lagrange(tuple(shares))
    value = sum(f * int.from_bytes(s) for f, s in zip(factors, shares.values(), strict=True))
    return (value % PRIME).to_bytes(SHARE_BYTES)[-KEY_BYTES:]


@lru_cache(maxsize=1)  # A round's secrets mostly have the same holders.
def _lagrange(holders: tuple[int, ...]) -> tuple[int, ...]:
    def factor(holder: int) -> int:
        above = below = 1
        for other in holders:
            if other != holder:
                above, below = above * other % PRIME, below * (other - holder) % PRIME
        return above * pow(below, -1, PRIME) % PRIME

    return tuple(map(factor, holders))
