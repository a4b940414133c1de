"""Pieces of the sentences that notes and errors are made of."""

import re
from collections.abc import Iterable


def listed(items: Iterable[object], limit: int = 8, *, of: int = 0) -> str:
    """Items as a phrase: a, b and c, or past the limit a, b and 7 more.

    `of` is the number of all items, if only the first are given.
    """
    words = [str(item) for item in items]
    if (count := max(of, len(words))) > limit:
        words[limit - 1 :] = [f"{count - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def legible(name: str) -> str:
    """A file's name as valid text: a byte that the locale cannot decode is spelled \\xfc."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def name_words(name: str) -> str:
    """Gives "patient id" for patientID, Patient_Id and PATIENT-ID."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", apart.lower()))
