"""Running assignments on a local executor. All of this blocks, so it has a thread of its own."""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import Struct, structs
from torch import nn

from fedcore import codec
from fedcore.clients import ClientData
from fedcore.codec import states
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.ports.executor import ClusterInfo, Executor, ProtocolConfig, Session, WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Notice, Result
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.settings import fill
from fedcore.weights import Layout, Weights
from fedcore.weights.modules import layout_of, named_tensors
from fedcore.work import before_starting, length_of, state_dict, uploads
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.payloads import name_of, split_announced
from fedcore_adapters.http.protocol import (
    MAX_PROBLEM_LENGTH,
    ProgressPoint,
    RunInfo,
    SiteAssignment,
    SiteReport,
)
from fedcore_adapters.http.site.policy import SitePolicy
from fedcore_adapters.http.site.state_store import SiteStateStore
from fedcore_adapters.http.spool import Cursor, Spool
from fedcore_adapters.http.stage_specs import rebuild


class SiteConfig(Struct, frozen=True, kw_only=True):
    """What a site brings to a run."""

    task: Task
    model: nn.Module
    data: ClientData
    threads: int | None
    device: str
    device_given: bool
    executor: Executor
    stages: Sequence[type[Stage]]
    approve: Callable[[Sequence[Stage]], bool] | None
    policy: SitePolicy
    state_dir: Path | None


class CachedTensors(Struct, frozen=True):
    name: str | None = None
    tensors: Weights = {}


class ActiveAssignment:
    """What the event loop and the runner's thread share of one assignment."""

    def __init__(self, assignment: SiteAssignment) -> None:
        self.assignment = assignment
        self.dropped = threading.Event()
        self.points: deque[ProgressPoint] = deque(maxlen=Limits().progress)


class LocalResult(Struct, frozen=True):
    report: SiteReport
    tensors: Weights | None = None
    base: Weights | None = None


class SiteRunner:
    def __init__(self, site: SiteConfig) -> None:
        self.held = {"weights": CachedTensors(), "announced": CachedTensors()}
        self.room = 0
        """The most bytes that one set of tensors may take."""
        self._site = site
        self._states = SiteStateStore(site.state_dir)
        self._stack = ExitStack()
        self._session: Session | None = None
        self._info: RunInfo | None = None
        self._layout = Layout({})
        self._told: set[Notice] = set()
        self._advice: list[Notice] = []
        self._job_ids = itertools.count()
        self._memory: bytes | None = None
        self._checked_config: bytes | None = None

    def prepare(self, info: RunInfo) -> None:
        """Get ready for a run, or raise `InvalidInput` with what does not match."""
        self._memory = None
        if self._info and (self._info.client, self._info.terms) == (info.client, info.terms):
            return
        self.close()
        site = self._site
        site.policy.check_rows(length_of(site.data.train))
        self._terms = terms = self._terms_of(info)
        setup = fill(
            WorkerConfig,
            structs.asdict(info.terms),
            terms=terms,
            task=site.task,
            model=site.model,
            clients={info.client: site.data},
            threads=site.threads or info.terms.threads,
            device=site.device,
        )
        self._advice = list(before_starting(setup, device_given=site.device_given))
        cluster = ClusterInfo(roster=[info.client], cohort=1)
        self._session = self._stack.enter_context(site.executor.open(setup, cluster))
        self._info, self.room = info, Limits().update_bytes(terms)
        # A site that built the very same model has no need to fetch the starting weights.
        live = dict(named_tensors(site.model))
        own = {name: live[name].detach().cpu().contiguous() for name in terms.layout.tensors}
        self.held = {"weights": CachedTensors(name_of(own), own), "announced": CachedTensors()}

    def receive(self, slot: str, name: str, spool: Spool) -> None:
        base = self.held[slot].tensors
        self.held[slot] = CachedTensors(name, codec.read(Cursor(spool), base, max_bytes=self.room))

    def perform(self, active: ActiveAssignment) -> LocalResult | None:
        """None if the assignment was dropped."""
        assert self._info is not None
        assignment = active.assignment
        try:
            own = Assignment(
                self._info.client,
                self._states.get(assignment.state),
                self._recall(assignment),
                assignment.notes,
            )
        except LookupError as error:
            return LocalResult(SiteReport(status="failed", problem=str(error)))
        broadcast = Broadcast(
            round=assignment.round,
            rounds=assignment.rounds,
            weights=self.held["weights"].tensors,
            staleness=assignment.staleness,
            announced=split_announced(self.held["announced"].tensors)
            if assignment.announced
            else {},
            config=self._config(assignment),
        )
        job = Job(
            id=next(self._job_ids), kind=assignment.kind, broadcast=broadcast, assignments=(own,)
        )
        result = self._run(job, active)
        return None if result is None else self._local_result(result, broadcast)

    def state_dict(self, stored: Weights) -> Weights:
        return state_dict(stored, self._layout)

    def wake(self) -> None:
        if (session := self._session) is not None:
            session.wake()

    def close(self) -> None:
        self._session = self._info = None
        self._stack.close()

    def _terms_of(self, info: RunInfo) -> ProtocolConfig:
        site, theirs = self._site, info.terms
        local = theirs.layout.having("local")
        # A coordinator of an earlier release federates fewer of the tensors that are not trained.
        known, also = theirs.layout.tensors, theirs.also_federate
        own = layout_of(site.model, local.__contains__, also, within=known)
        if difference := theirs.layout.difference(own):
            raise InvalidInput(
                f"This site's model does not match the coordinator's: {difference}. "
                "Build the same model on both ends."
            )
        self._layout = own
        stages = tuple(rebuild(spec, site.stages) for spec in theirs.stages)
        halves = [stage for stage in stages if type(stage) is not Stage]
        if site.approve is not None and not site.approve(halves):
            raise InvalidInput(f"This site does not approve of the run's stages: {halves}.")
        return fill(ProtocolConfig, structs.asdict(theirs), stages=stages, raw_updates=True)

    def _recall(self, assignment: SiteAssignment) -> bytes | None:
        """Only ever the newest memory: a stage relies on it to refuse a second, forbidden ask."""
        if assignment.kind == "test":
            return None
        if not assignment.remembers:
            self._memory = None
        elif self._memory is None:
            raise LookupError("the site restarted in this round, and so lost its secrets for it")
        return self._memory

    def _config(self, assignment: SiteAssignment) -> dict[str, Any]:
        config = (
            dict(states.unflatten(codec.decode(assignment.config))) if assignment.config else {}
        )
        self._site.policy.check_config(config)
        if assignment.kind == "train" and assignment.config != self._checked_config:
            self._site.task.check(self._site.model, config)
            self._checked_config = assignment.config
        return config

    def _run(self, job: Job, active: ActiveAssignment) -> Result | None:
        session = self._session
        assert session is not None
        session.submit(job)
        while not active.dropped.is_set():
            for news in session.poll(None):
                if isinstance(news, Finished):
                    return session.take(job.id)
                active.points.append((news.split, news.name, news.value))
        session.abandon()
        return None

    def _local_result(self, result: Result, broadcast: Broadcast) -> LocalResult:
        (outcome,) = result.outcomes
        if outcome.memory is not None:
            self._memory = outcome.memory
        report = SiteReport(
            status=outcome.status,
            problem=outcome.problem[-MAX_PROBLEM_LENGTH:],
            metrics=outcome.metrics,
            examples=outcome.examples,
            state=None if outcome.state is None else self._states.put(outcome.state),
            remembers=outcome.memory is not None,
            testable=outcome.testable,
            reply=outcome.reply,
            dynamic=outcome.dynamic,
        )
        raised = [*self._advice, *outcome.notices][:20]
        for notice in (each for each in raised if each not in self._told):
            self._told.add(notice)
            warnings.warn(FedcoreWarning(notice.message, notice.code), stacklevel=1)
        if self._info is not None and self._info.takes_notices:
            notices = [(n.code, n.message[:2000], n.subject[:200]) for n in raised]
            report = structs.replace(report, unchanged=outcome.unchanged, notices=notices)
        if not result.updates:
            return LocalResult(report)
        (update,) = result.updates
        tensors = uploads.to_tensors(update)
        # An executor may keep its last result, and with it a whole model.
        update.delta.clear()
        update.trained.clear()
        return LocalResult(report, tensors, uploads.base_for(self._terms, broadcast.weights))
