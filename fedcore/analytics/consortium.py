"""The coordinator's half of a study, as a state machine with no I/O.

A job is a coroutine that stops at each question. Its whole state is a journal of the answers so
far, so a study is resumed by running the job again on the journal.
"""

import itertools
import math
import operator
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, msgpack

from fedcore.analytics import arrays
from fedcore.analytics.analysis import is_query
from fedcore.analytics.arrays import Integers, Sums
from fedcore.analytics.questions import HEADER, MAX_WORDS, AnswerSlot, Question
from fedcore.analytics.site_table import SiteTable
from fedcore.clients import ClientId
from fedcore.data.typed import TypedTable
from fedcore.data.wording import counted
from fedcore.errors import InvalidInput, RunFailed, RunMismatch
from fedcore.ports.jobs import Notice

T = TypeVar("T")

_USUAL_SLOT = 128


class PendingQuestion(Struct, frozen=True):
    question: Question
    slots: dict[ClientId, AnswerSlot]
    """Empty for a sum."""

    def __await__(self) -> Generator["PendingQuestion", Integers, Integers]:
        return (yield self)


class Consortium:
    """All sites of a study, as a job's `run` sees them. Every site is in every answer."""

    def __init__(
        self, names: Sequence[ClientId], *, min_cell: int, masked: bool, journal: list[bytes]
    ) -> None:
        self.names = tuple(names)
        """The sites' names."""
        self.min_cell = min_cell
        """The smallest count above zero that a result may show."""
        self.masked = masked
        """Whether the study has secure aggregation."""
        self.rows = 0
        """The rows of all sites, known from the first answer on."""
        self.journal = journal
        self.notices: dict[tuple[str, str], Notice] = {}
        self.metrics: dict[str, float] = {}
        self._next = 0

    async def sum(self, query: Callable[..., Any], /, **arguments: Any) -> Sums:
        """Ask every site a query that returns a dict of numbers and arrays, and add the answers.

        The sum is exact, and does not depend on the order of the sites. Floats are summed in fixed
        point, which covers magnitudes from 4e-44 to 2e43. An answer may have 8 million words, of
        which an integer takes one and a float six.
        """
        packed, empty = arrays.pack(arguments), SiteTable(TypedTable({}, 0, ()))
        like = arrays.as_sums(query(empty, **arrays.unpack(packed)))
        question = Question(query=_name(query), arguments=packed, words=arrays.word_count(like))
        return arrays.from_words(await self._ask(question, {}), like)

    async def gather(
        self, query: Callable[..., Any], kind: type[T], /, **arguments: Any
    ) -> dict[ClientId, T]:
        """Ask every site a query, and return each one's own answer, as the type `kind`.

        Secure aggregation does not hide these answers.
        """
        packed, sizes = arrays.pack(arguments), [_USUAL_SLOT] * len(self.names)
        for _ in range(2):  # The second time, each slot has the size that its site asked for.
            *starts, end = itertools.accumulate(sizes, initial=0)
            slots = dict(zip(self.names, map(AnswerSlot, starts, sizes), strict=True))
            words = await self._ask(
                Question(query=_name(query), arguments=packed, words=end), slots
            )
            needed = [1 + math.ceil(max(words[start], 0) / 8) for start in starts]
            if all(map(operator.le, needed, sizes)):
                break
            sizes = needed
        found = {}
        for name, slot in slots.items():
            own = words[slot.start + 1 : slot.start + slot.words].tobytes()[: words[slot.start]]
            try:
                found[name] = msgspec.convert(arrays.unpack(own), kind)
            except (ValueError, TypeError, msgspec.MsgspecError) as error:
                raise RunFailed(
                    f"The answer of {name!r} to {_name(query)} cannot be read: {error!s:.200}."
                ) from None
        return found

    async def keep(self, name: str, step: Callable[[], Awaitable[Any]]) -> Any:
        """Run a step, and from then on keep its value in place of the answers that it needed.

        This keeps a long job small on disk. The value must be plain, and the name unique in the
        job.
        """
        start, label = self._next, f"kept {name}"
        if start == len(self.journal) or _entry(self.journal[start])[0] != label:
            value = await step()
            self.journal[start:] = [msgpack.encode((label, arrays.pack(value)))]
        self._next = start + 1
        return arrays.unpack(_entry(self.journal[start])[1])

    def warn(self, code: str, message: str, subject: str = "") -> None:
        """Add a warning, which is issued when the study ends and printed under its table."""
        self.notices.setdefault((code, subject), Notice(code, message, subject))

    def log(self, name: str, value: float) -> None:
        """Add a value to the "train" metrics of the round whose answer just came."""
        self.metrics[name] = value

    async def _ask(self, question: Question, slots: dict[ClientId, AnswerSlot]) -> Integers:
        if question.words > MAX_WORDS or len(question.arguments) > 8 * MAX_WORDS:
            raise InvalidInput(
                f"The query {question.query} or its answer would have over {MAX_WORDS:,} numbers. "
                "Use fewer columns, categories, bins or levels of a tree."
            )
        label = f"{question.query} {question.words}"
        if self._next == len(self.journal):
            words = await PendingQuestion(question, slots)
            self.journal.append(msgpack.encode((label, words.astype("<i8", copy=False).data)))
        logged, raw = _entry(self.journal[self._next])
        if logged != label:
            raise RunMismatch(
                f"The study cannot be continued: its job asks {question.query!r}, where the run "
                "had asked something else. Restore the job's code, or name a new run_dir."
            )
        self._next += 1
        words = np.frombuffer(raw, "<i8")
        self._check_header(*words[:HEADER].tolist())
        return words[HEADER:]

    def _check_header(self, rows: int, rounded: int, unused: int) -> None:
        if self.rows and rows != self.rows:
            raise RunMismatch(
                f"The sites had {self.rows:,} rows when the study began, and now have {rows:,}. "
                "Restore the table that changed, or begin again in a new run_dir."
            )
        self.rows = rows
        if unused:
            self.warn(
                "site-unused",
                f"The result has nothing from {unused} of the {len(self.names)} sites, where no "
                "row has every value that it needs.",
            )
        if rounded:
            self.warn(
                "counts-rounded",
                f"The result is approximate: by their min_cell, {counted(rounded, 'site')} moved "
                "rows to nearby bins. For an exact one, have the sites require SecureAggregation.",
            )


def _name(query: Callable[..., Any]) -> str:
    if not is_query(query):
        raise InvalidInput(f"Sites answer only methods that are marked @query, unlike {query!r}.")
    return query.__name__


def _entry(packed: bytes) -> tuple[str, bytes]:
    return msgpack.decode(packed, type=tuple[str, bytes])
