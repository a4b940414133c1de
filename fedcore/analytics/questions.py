"""A question as it travels to the sites, and a site's answer to it as words."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from fedcore.analytics import arrays
from fedcore.analytics.arrays import Integers
from fedcore.analytics.site_table import SiteTable
from fedcore.errors import InvalidInput, RunFailed

MAX_WORDS = 1 << 23
HEADER = 3
"""An answer begins with the site's rows, whether its policy has rounded any counts, and whether the
query could use none of the rows."""


class Question(Struct, frozen=True, kw_only=True):
    query: str
    arguments: bytes
    words: int
    """In an answer, after its header."""


class AnswerSlot(Struct, frozen=True):
    """Single answers travel as a sum too: each site has a slot among zeros. It writes the length
    of its packed answer there, and then that answer if it fits."""

    start: int
    words: int


def answer(
    question: Question, slot: AnswerSlot | None, function: Callable[..., Any], table: SiteTable
) -> Integers:
    if not 0 <= question.words <= MAX_WORDS:
        raise InvalidInput(f"An answer may have {MAX_WORDS:,} words, not {question.words:,}.")
    table.begin(summed=slot is None)
    value = function(table, **arrays.unpack(question.arguments))
    words = np.zeros(HEADER + question.words, np.int64)
    words[:HEADER] = table.rows, table.was_rounded, table.was_unused
    if slot is not None:
        packed, own = arrays.pack(value), words[HEADER + slot.start :][: slot.words]
        own[0] = len(packed)
        if len(packed) <= own[1:].nbytes:
            own[1:] = np.frombuffer(packed.ljust(own[1:].nbytes, b"\0"), "<i8")
    elif len(sums := arrays.to_words(arrays.as_sums(value))) == question.words:
        words[HEADER:] = sums
    else:
        raise RunFailed(
            f"The answer to {question.query} must have the same shapes and types at every site, "
            "and for a table without rows."
        )
    return words
