"""Pieces of the sentences that notes and errors are made of."""

from collections.abc import Iterable


def listed(items: Iterable[object], limit: int = 8) -> str:
    """Items as a phrase: a, b and c, or past the limit a, b and 7 more."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit - 1 :] = [f"{len(words) - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
