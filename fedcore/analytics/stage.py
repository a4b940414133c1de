"""A study as the engine sees it: each round is one question, whose answers are summed as extras.

In format 1, the server's state has `format` and `journal`, the list of the answers so far. A
resumed study runs its job again on that journal.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from msgspec import Struct, msgpack, structs
from torch import nn

from fedcore.analytics import catalog, questions
from fedcore.analytics.analysis import Analysis, is_query
from fedcore.analytics.arrays import Integers
from fedcore.analytics.consortium import Consortium, PendingQuestion
from fedcore.analytics.questions import HEADER, MAX_WORDS, AnswerSlot, Question
from fedcore.clients import ClientData, ClientId
from fedcore.context import Context
from fedcore.errors import InvalidInput, NewerFormat, RunFailed
from fedcore.events import ClientFailed, RoundCompleted, UpdateRejected, WarningRaised
from fedcore.formats import identifier
from fedcore.metrics import Split
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    InteractiveStage,
    ServerContext,
    Total,
    Update,
)
from fedcore.ports.store import EventStore
from fedcore.results import TestResult, TrainResult
from fedcore.weights import Layout, Specs, TensorSpec, Weights, raw_bytes
from fedcore.work.failures import error_cause

FORMAT = 1
"""Of a study's description, its questions and its journal."""
_ANSWER = "answer"
_ATTEMPTS = 3


class QuestionCounter(nn.Module):
    """A study has no model. Its weights count the questions that were answered."""

    def __init__(self) -> None:
        super().__init__()
        self.answered = nn.Parameter(torch.zeros(1, dtype=torch.float64))


class JobExecution:
    """One start's run of a job. It is also the rule that ends the rounds."""

    def __init__(self) -> None:
        self.pending: PendingQuestion | None = None
        self.finished = False
        self.result: Any = None
        self.attempts = 0

    def assign(self, job: Analysis[Any], *, min_cell: int, masked: bool) -> None:
        self._job, self._min_cell, self._masked = job, min_cell, masked

    def start(self, names: Sequence[ClientId], journal: list[bytes]) -> None:
        self.sites = Consortium(
            names, min_cell=self._min_cell, masked=self._masked, journal=journal
        )
        self._coroutine = self._job.run(self.sites)
        self.advance(None)

    def advance(self, words: Integers | None) -> None:
        self.attempts, self.sites.metrics = 0, {}
        try:
            self.pending = self._coroutine.send(words)
        except StopIteration as end:
            self.pending, self.finished, self.result = None, True, end.value
        else:
            if not isinstance(self.pending, PendingQuestion):
                raise InvalidInput("A job's run() may await only the methods of its sites.")

    def stopping(self, round: int, store: EventStore) -> str | None:
        if self.attempts < _ATTEMPTS:
            return "completed" if self.finished else None
        causes = {each.client: each.reason for each in store.events(UpdateRejected, round=round)}
        causes |= {each.client: each.error for each in store.events(ClientFailed, round=round)}
        lines = [f"{site!r}: {error_cause(why).rstrip('.'):.500}." for site, why in causes.items()]
        skipped = [each.skipped or "" for each in store.events(RoundCompleted, round=round)]
        raise RunFailed(
            f"A study needs every site, and not all answered. {' '.join(lines or skipped)} Mend "
            "that and start again, which with a run_dir goes on from here; or leave the site out."
        )


@identifier("StudyQuestions")
class QuestionStage(InteractiveStage, frozen=True, kw_only=True, dict=True):
    """Its fields are there for a resumed run to be compared by."""

    capabilities = (
        Capability.ANNOUNCES
        | Capability.BRIEFS
        | Capability.WRAPS_TRAINING
        | Capability.SENDS
        | Capability.ADDS_EXTRAS
    )

    job: str
    job_settings: dict[str, str]
    sites: str
    """A digest of their names."""
    tables: str = ""
    """In a simulation, a digest of the sites' rows."""

    @cached_property
    def execution(self) -> JobExecution:
        """At the coordinator alone: no copy of the stage has it."""
        return JobExecution()

    def extras(self, layout: Layout) -> Specs:
        return {_ANSWER: TensorSpec((HEADER + MAX_WORDS,), "int64")}

    def extras_for(self, announced: Weights) -> Specs:
        return {_ANSWER: TensorSpec((HEADER + _question(announced).words,), "int64")}

    def start(self, server: ServerContext) -> None:
        if (format := server.state.get("format", FORMAT)) > FORMAT:
            raise NewerFormat(f"This study has format {format}. Upgrade fedcore to continue it.")
        self.execution.start(server.clients, list(server.state.get("journal", ())))

    def announce(self, server: ServerContext) -> Weights:
        assert self.execution.pending is not None
        self.execution.attempts += 1
        packed = bytearray(msgpack.encode(self.execution.pending.question))
        return {"question": torch.frombuffer(packed, dtype=torch.uint8)}

    def brief(self, cohort: Sequence[ClientId], server: ServerContext) -> Mapping[ClientId, bytes]:
        assert self.execution.pending is not None
        return {site: msgpack.encode(self.execution.pending.slots.get(site)) for site in cohort}

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        slot = msgpack.decode(visit.note, type=AnswerSlot | None)
        visit.context.state["question"] = _question(visit.announced), slot
        yield

    def send(self, update: Update, visit: ClientContext) -> Update:
        words = torch.from_numpy(visit.context.state.pop(_ANSWER))
        return structs.replace(update, extras={_ANSWER: words})

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        (execution := self.execution).advance(total.extras[_ANSWER].numpy())
        server.state.update(format=FORMAT, journal=list(execution.sites.journal))
        for name, value in execution.sites.metrics.items():
            server.log(name, value)
        if execution.finished:
            logged = {(each.code, each.subject) for each in server.store.events(WarningRaised)}
            for key, notice in execution.sites.notices.items():
                if key not in logged:
                    server.record(WarningRaised(notice.code, notice.message, notice.subject))
        return delta


class QuestionTask(Struct, frozen=True):
    """It has a site's table but not the question, and the stage the reverse. So the two pass the
    question and the answer through `Context.state`, which is empty again when the turn ends."""

    job: Analysis[Any]
    threads: int

    framework = "pytorch"
    tests = False

    @property
    def runs(self) -> str:
        given = structs.asdict(self.job).items()
        settings = (f"{k}={v!r:.200}" for k, v in given if v not in (None, (), [], {}))
        return f"the study {type(self.job).__name__}({', '.join(settings)})"

    @property
    def sends(self) -> str:
        return f"its count of rows; the names of its columns and categories; {self.job.sends}"

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        if config:
            raise InvalidInput("A study takes no config.")

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        question, slot = context.state.pop("question")
        shared = {each.__name__: each for each in catalog.QUERIES}
        function: Any = getattr(self.job, question.query, shared.get(question.query))
        if not is_query(function):
            raise InvalidInput(f"{type(self.job).__name__} has no query {question.query!r:.100}.")
        data.train.threads = self.threads
        context.state[_ANSWER] = questions.answer(question, slot, function, data.train)
        with torch.no_grad():
            next(model.parameters()).add_(1)
        return TrainResult(metrics={f"words/{question.query}": question.words})

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        return TestResult()


def _question(announced: Weights) -> Question:
    return msgpack.decode(raw_bytes(announced["question"]), type=Question)
