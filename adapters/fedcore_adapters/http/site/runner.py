"""Running assignments on a local executor. All of this blocks, so it has a thread of its own."""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore import codec
from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.ports.executor import ClusterInfo, Executor, ProtocolConfig, Session, WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Kind, Notice, Result
from fedcore.ports.stage import Stage
from fedcore.settings import fill
from fedcore.weights import Layout, Weights
from fedcore.weights.modules import layout_of, named_tensors
from fedcore.work import before_starting, state_dict, uploads
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.payloads import name_of, split_announced
from fedcore_adapters.http.protocol import (
    MAX_LOG_POINTS,
    MAX_PROBLEM_LENGTH,
    ProgressBatch,
    ProgressPoint,
    RunInfo,
    SiteAssignment,
    SiteReport,
)
from fedcore_adapters.http.site.audit import AuditLog
from fedcore_adapters.http.site.guard import PolicyGuard
from fedcore_adapters.http.site.offer import SiteSetup, refuse_budget
from fedcore_adapters.http.site.state_store import SiteStateStore
from fedcore_adapters.http.site.summary import summary_of
from fedcore_adapters.http.spool import Cursor, Spool
from fedcore_adapters.http.stage_specs import rebuild


class SiteConfig(Struct, frozen=True, kw_only=True):
    """What a site brings to every run."""

    setup: Callable[[ClientId, dict[str, Any]], SiteSetup]
    threads: int | None
    executor: Executor
    approve: Callable[[Sequence[Stage]], bool] | None
    state_dir: Path | None
    spool_dir: Path | None


class CachedTensors(Struct, frozen=True):
    name: str | None = None
    tensors: Weights = {}


class ActiveAssignment:
    """What the event loop and the runner's thread share of one assignment."""

    def __init__(self, assignment: SiteAssignment) -> None:
        self.assignment = assignment
        self.dropped = threading.Event()
        self.points: deque[ProgressPoint] = deque(maxlen=Limits().progress)
        self._logged = 0

    def next_log(self) -> ProgressBatch:
        count = min(len(self.points), MAX_LOG_POINTS)
        log = ProgressBatch(self._logged, [self.points.popleft() for _ in range(count)])
        self._logged += count
        return log


class LocalResult(Struct, frozen=True):
    report: SiteReport
    tensors: Weights | None = None
    base: Weights | None = None
    problem: str = ""
    """In full, whatever the report says."""


class SiteRunner:
    def __init__(self, site: SiteConfig, audit: AuditLog) -> None:
        self.held = {"weights": CachedTensors(), "announced": CachedTensors()}
        self.room = 0
        """The most bytes that one set of tensors may take."""
        self._site = site
        self._audit = audit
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

    def is_open_for(self, info: RunInfo) -> bool:
        """Whether this is the run that the site works on, after a restart of the coordinator."""
        return self._session is not None and self._info is not None and _same_run(self._info, info)

    def review(self, info: RunInfo, own: SiteSetup) -> dict[str, str]:
        """Check the run, or raise `InvalidInput` with what does not fit. Returns its summary."""
        self._info, self._own, self._memory, self._checked_config = info, own, None, None
        device = own.device or next((t.device for _, t in named_tensors(own.model)), "cpu")
        setup = fill(
            WorkerConfig,
            structs.asdict(info.terms),
            terms=self._terms_of(info),
            task=own.task,
            model=own.model,
            clients={info.client: own.data},
            threads=self._site.threads or info.terms.threads,
            device=str(device),
        )
        self.guard = PolicyGuard(own, setup, self._audit, self._site.state_dir)
        config = self._config(info.config, "train" if info.config else "ask")
        return summary_of(own, self.guard, config)

    def open(self) -> None:
        """Get ready for the turns of the run that was reviewed, unless that is done."""
        if self._session is not None:
            return
        assert self._info is not None
        if self._site.state_dir is None:
            refuse_budget(self._own.policy)
        self._states.begin(f"{self._info.run}/{self._info.client}")
        setup, given = self.guard.setup, self._own.device is not None
        self._advice = list(before_starting(setup, device_given=given))
        cluster = ClusterInfo(roster=[self._info.client], cohort=1)
        self._session = self._stack.enter_context(self._site.executor.open(setup, cluster))
        self.room = Limits().update_bytes(setup.terms)
        # A site that built the very same model has no need to fetch the starting weights.
        live = dict(named_tensors(setup.model))
        own = {name: live[name].detach().cpu().contiguous() for name in setup.terms.layout.tensors}
        self.held = {"weights": CachedTensors(name_of(own), own), "announced": CachedTensors()}

    def receive(self, role: str, name: str, spool: Spool) -> None:
        base = self.held[role].tensors
        self.held[role] = CachedTensors(name, codec.read(Cursor(spool), base, max_bytes=self.room))

    def perform(self, active: ActiveAssignment) -> LocalResult | None:
        """None if the assignment was dropped."""
        assert self._info is not None
        assignment = active.assignment
        config = self._config(assignment.config, assignment.kind)
        if excuse := self.guard.excuse(assignment.kind):
            return _failure(excuse)
        try:
            state, memory = self._states.get(assignment.state), self._recall(assignment)
        except LookupError as error:
            return _failure(str(error))
        broadcast = Broadcast(
            round=assignment.round,
            rounds=assignment.rounds,
            weights=self.held["weights"].tensors,
            staleness=assignment.staleness,
            announced=split_announced(self.held["announced"].tensors)
            if assignment.announced
            else {},
            config=config,
        )
        notes = self.guard.begin(assignment.kind, assignment.notes, broadcast)
        own = Assignment(self._info.client, state, memory, notes)
        job = Job(
            id=next(self._job_ids), kind=assignment.kind, broadcast=broadcast, assignments=(own,)
        )
        result = self._run(job, active)
        return None if result is None else self._local_result(result, job)

    def in_force(self, assignment: SiteAssignment) -> dict[str, Any]:
        return self.guard.in_force(assignment.round, _unpacked(assignment.config))

    def state_dict(self, stored: Weights) -> Weights:
        return state_dict(stored, self._layout)

    def wake(self) -> None:
        if (session := self._session) is not None:
            session.wake()

    def close(self) -> None:
        self._session = None
        self._stack.close()

    def forget(self) -> None:
        """Close, and let go of the run's weights."""
        self.close()
        self.held = dict.fromkeys(self.held, CachedTensors())
        self._told.clear()

    def _terms_of(self, info: RunInfo) -> ProtocolConfig:
        site, theirs, approve = self._own, info.terms, self._site.approve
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
        if approve is not None and not approve(halves):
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

    def _config(self, packed: bytes, kind: Kind) -> dict[str, Any]:
        config = _unpacked(packed)
        if config or kind == "train":  # A coordinator of release 0.1.0 asks without one.
            self.guard.check_config(config)
        if kind == "train" and packed != self._checked_config:
            self._own.task.check(self._own.model, config)
            self._checked_config = packed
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

    def _local_result(self, result: Result, job: Job) -> LocalResult:
        (whole,) = result.outcomes
        if whole.memory is not None:
            self._memory = whole.memory
        whole = structs.replace(whole, notices=(*self._advice, *whole.notices)[:20])
        for notice in (each for each in whole.notices if each not in self._told):
            self._told.add(notice)
            warnings.warn(FedcoreWarning(notice.message, notice.code), stacklevel=1)
        outcome = self.guard.released(job.kind, whole)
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
        if self._info is not None and self._info.takes_notices:
            notices = [(n.code, n.message[:2000], n.subject[:200]) for n in outcome.notices]
            report = structs.replace(report, unchanged=outcome.unchanged, notices=notices)
        if not result.updates:
            return LocalResult(report, problem=whole.problem)
        (update,) = result.updates
        tensors = uploads.to_tensors(update)
        # An executor may keep its last result, and with it a whole model.
        update.delta.clear()
        update.trained.clear()
        base = uploads.base_for(self.guard.setup.terms, job.broadcast.weights)
        return LocalResult(report, tensors, base)


def _failure(problem: str) -> LocalResult:
    """For a problem of the site's own wording, which holds no data."""
    return LocalResult(SiteReport(status="failed", problem=problem), problem=problem)


def _same_run(one: RunInfo, other: RunInfo) -> bool:
    parts = attrgetter("run", "client", "terms", "description")
    return bool(parts(one) == parts(other))


def _unpacked(config: bytes) -> dict[str, Any]:
    return dict(states.unflatten(codec.decode(config))) if config else {}
