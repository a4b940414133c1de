"""Carrying out orders on a local executor. All of this blocks, so it has a thread of its own."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import Struct
from torch import nn

from fedcore import codec, states
from fedcore.clients import ClientData
from fedcore.errors import InvalidInput
from fedcore.modules import layout_of, named_tensors
from fedcore.ports.executor import Executor, Session, Setup, Terms, Venue
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Result
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.weights import Weights
from fedcore.work import uploads
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.parcels import name_of, split_announced
from fedcore_adapters.http.protocol import MAX_PROBLEM_LENGTH, Offer, Order, Point, Report
from fedcore_adapters.http.recipes import rebuild
from fedcore_adapters.http.site.locker import Locker
from fedcore_adapters.http.spool import Cursor, Spool


class Equipment(Struct, frozen=True, kw_only=True):
    """What a site brings to a run."""

    task: Task
    model: nn.Module
    data: ClientData
    threads: int | None
    device: str
    executor: Executor
    stages: Sequence[type[Stage]]
    approve: Callable[[Sequence[Stage]], bool] | None
    state_dir: Path | None


class Held(Struct, frozen=True):
    name: str | None = None
    tensors: Weights = {}


class Turn:
    """What the event loop and the workshop's thread share of one order."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.dropped = threading.Event()
        self.points: deque[Point] = deque(maxlen=Limits().progress)


class Made(Struct, frozen=True):
    report: Report
    tensors: Weights | None = None
    base: Weights | None = None


class Workshop:
    def __init__(self, equipment: Equipment) -> None:
        self.held = {"weights": Held(), "announced": Held()}
        self.room = 0
        """The most bytes that one set of tensors may take."""
        self._equipment = equipment
        self._locker = Locker(equipment.state_dir)
        self._stack = ExitStack()
        self._session: Session | None = None
        self._offer: Offer | None = None
        self._job_ids = itertools.count()
        self._memory: bytes | None = None
        self._checked_config: bytes | None = None

    def prepare(self, offer: Offer) -> None:
        """Get ready for a run, or raise `InvalidInput` with what does not match."""
        self._memory = None
        if self._offer and (self._offer.client, self._offer.terms) == (offer.client, offer.terms):
            return
        self.close()
        equipment = self._equipment
        self._terms = terms = self._terms_of(offer)
        setup = Setup(
            terms=terms,
            task=equipment.task,
            model=equipment.model,
            clients={offer.client: equipment.data},
            threads=equipment.threads or offer.terms.threads,
            device=equipment.device,
            client_timeout=offer.terms.client_timeout,
        )
        venue = Venue(roster=[offer.client], cohort=1)
        self._session = self._stack.enter_context(equipment.executor.open(setup, venue))
        self._offer, self.room = offer, Limits().update_bytes(terms)
        # A site that built the very same model has no need to fetch the starting weights.
        live = dict(named_tensors(equipment.model))
        own = {name: live[name].detach().cpu().contiguous() for name in terms.layout.tensors}
        self.held = {"weights": Held(name_of(own), own), "announced": Held()}

    def receive(self, slot: str, name: str, spool: Spool) -> None:
        base = self.held[slot].tensors
        self.held[slot] = Held(name, codec.read(Cursor(spool), base, max_bytes=self.room))

    def perform(self, turn: Turn) -> Made | None:
        """None if the order was dropped."""
        assert self._offer is not None
        order = turn.order
        try:
            assignment = Assignment(
                self._offer.client, self._locker.get(order.state), self._recall(order), order.notes
            )
        except LookupError as error:
            return Made(Report(status="failed", problem=str(error)))
        broadcast = Broadcast(
            round=order.round,
            weights=self.held["weights"].tensors,
            staleness=order.staleness,
            announced=split_announced(self.held["announced"].tensors) if order.announced else {},
            config=self._config(order),
        )
        job = Job(
            id=next(self._job_ids), kind=order.kind, broadcast=broadcast, assignments=(assignment,)
        )
        result = self._run(job, turn)
        return None if result is None else self._made(result, broadcast)

    def wake(self) -> None:
        if (session := self._session) is not None:
            session.wake()

    def close(self) -> None:
        self._session = self._offer = None
        self._stack.close()

    def _terms_of(self, offer: Offer) -> Terms:
        equipment, theirs = self._equipment, offer.terms
        local = theirs.layout.having("local")
        if difference := theirs.layout.difference(layout_of(equipment.model, local.__contains__)):
            raise InvalidInput(
                f"This site's model does not match the coordinator's: {difference}. "
                "Build the same model on both ends."
            )
        stages = tuple(rebuild(recipe, equipment.stages) for recipe in theirs.stages)
        halves = [stage for stage in stages if type(stage) is not Stage]
        if equipment.approve is not None and not equipment.approve(halves):
            raise InvalidInput(f"This site does not approve of the run's stages: {halves}.")
        return Terms(
            seed=theirs.seed,
            rounds=theirs.rounds,
            layout=theirs.layout,
            stages=stages,
            raw_updates=True,
            client_metrics=theirs.client_metrics,
            max_examples=theirs.max_examples,
        )

    def _recall(self, order: Order) -> bytes | None:
        """Only ever the newest memory: a stage relies on it to refuse a second, forbidden ask."""
        if order.kind == "test":
            return None
        if not order.remembers:
            self._memory = None
        elif self._memory is None:
            raise LookupError("the site restarted in this round, and so lost its secrets for it")
        return self._memory

    def _config(self, order: Order) -> dict[str, Any]:
        config = dict(states.unflatten(codec.decode(order.config))) if order.config else {}
        if order.kind == "train" and order.config != self._checked_config:
            self._equipment.task.check(self._equipment.model, config)
            self._checked_config = order.config
        return config

    def _run(self, job: Job, turn: Turn) -> Result | None:
        session = self._session
        assert session is not None
        session.submit(job)
        while not turn.dropped.is_set():
            for news in session.poll(None):
                if isinstance(news, Finished):
                    return session.take(job.id)
                turn.points.append((news.split, news.name, news.value))
        session.abandon()
        return None

    def _made(self, result: Result, broadcast: Broadcast) -> Made:
        (outcome,) = result.outcomes
        if outcome.memory is not None:
            self._memory = outcome.memory
        report = Report(
            status=outcome.status,
            problem=outcome.problem[-MAX_PROBLEM_LENGTH:],
            metrics=outcome.metrics,
            examples=outcome.examples,
            state=None if outcome.state is None else self._locker.put(outcome.state),
            remembers=outcome.memory is not None,
            testable=outcome.testable,
            reply=outcome.reply,
        )
        if not result.updates:
            return Made(report)
        (update,) = result.updates
        tensors = uploads.to_tensors(update)
        update.delta.clear()  # An executor may keep its last result, and with it a whole model.
        return Made(report, tensors, uploads.base_for(self._terms, broadcast.weights))
