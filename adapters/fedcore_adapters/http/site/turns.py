"""A site at work in one run. One poll is always open, and it has at most one assignment."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec import structs

from fedcore.errors import CodecError, InvalidInput, PolicyRefused, RunFailed
from fedcore.executors import Wakeup
from fedcore.weights import Weights
from fedcore_adapters.http.payloads import read_report, write_upload
from fedcore_adapters.http.protocol import (
    MAX_LOG_POINTS,
    MAX_PROBLEM_LENGTH,
    Instruction,
    Join,
    RequestRejected,
    RunEnded,
    RunInfo,
    SiteAssignment,
    SiteReport,
    Status,
    Wait,
)
from fedcore_adapters.http.site.guard import WITHHELD, SiteRetired
from fedcore_adapters.http.site.last_upload import LastUpload, turn_key
from fedcore_adapters.http.site.runner import ActiveAssignment, SiteConfig, SiteRunner
from fedcore_adapters.http.site.transport import HttpTransport
from fedcore_adapters.http.spool import Spool, outcome_of

T = TypeVar("T")

LEAVING_SECONDS = 1.0

_log = logging.getLogger(__name__)
_LOG_SECONDS = 0.5
_OBJECTING_SECONDS = 10.0
_ASSIGNMENT_IS_OVER = (Status.UNWANTED, Status.JOIN_FIRST)
_REJECTIONS = (Status.TOO_LARGE, Status.REJECTED)
_ANSWERS = {"train": "update", "test": "test result", "ask": "reply"}


class RunDeclined(Exception):
    """The site has told the coordinator that it takes no part, because of `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _AssignmentTask:
    def __init__(self, assignment: SiteAssignment) -> None:
        self.active = ActiveAssignment(assignment)
        self.scope = anyio.CancelScope()
        self.over = anyio.Event()
        self.uploading = False


class TurnTaker:
    def __init__(self, transport: HttpTransport, runner: SiteRunner, site: SiteConfig) -> None:
        self.thread = ThreadPoolExecutor(1, "fedcore-site")
        self.retired: SiteRetired | None = None
        self._transport = transport
        self._runner = runner
        self._spool_dir = site.spool_dir
        self._last_upload = LastUpload(site.state_dir)

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await outcome_of(self.thread.submit(function, *arguments))

    async def until_the_end(self, info: RunInfo) -> tuple[RunEnded, Weights | None]:
        """Take the turns of a run that the site has joined."""
        self._info, self.retired = info, None
        try:
            async with anyio.create_task_group() as tasks:
                end = await self._follow_instructions(tasks)
        except ExceptionGroup as group:
            raise _first(group) from None
        self.thread.submit(self._runner.close)  # The worker's memory is free for the download.
        try:
            await self._fetch("weights", end.weights)
        except RequestRejected:
            return end, None
        return end, None if end.weights is None else self._runner.held["weights"].tensors

    async def object_to(self, info: RunInfo, error: Exception, *, shared: bool, final: bool) -> str:
        """Tell the coordinator why the site takes no part, in the words that are returned."""
        by_policy = isinstance(error, PolicyRefused)
        text = str(error)[: MAX_PROBLEM_LENGTH // 10] if by_policy or shared else WITHHELD
        join = Join(info.session, text, "declined" if by_policy or final else None)
        if isinstance(error, SiteRetired):
            join = structs.replace(join, refusal="retired")
        # The cause matters more than word of it getting through.
        with anyio.move_on_after(_OBJECTING_SECONDS), suppress(Exception):
            await self._transport.post("join", join, objection=text)
        return text

    async def _follow_instructions(self, tasks: TaskGroup) -> RunEnded:
        work: _AssignmentTask | None = None
        while True:
            working = None if work is None else work.active.assignment.id
            instruction = await self._transport.poll("poll", working, Instruction)
            if isinstance(instruction, Wait):
                continue
            if work is not None:
                # The next assignment can overtake the answer to an upload. Cancelling that would
                # cost a connection.
                with anyio.move_on_after(LEAVING_SECONDS if work.uploading else 0):
                    await work.over.wait()
                work.scope.cancel()
                await work.over.wait()
            if isinstance(instruction, RunEnded):
                return instruction
            work = _AssignmentTask(instruction) if isinstance(instruction, SiteAssignment) else None
            if work is not None:
                tasks.start_soon(self._work_on, work)

    async def _work_on(self, work: _AssignmentTask) -> None:
        try:
            with work.scope:
                await self._carry_out(work)
        except RequestRejected as rejection:
            if rejection.status in _REJECTIONS:
                _log.warning("Round %d: %s", work.active.assignment.round, rejection)
            elif rejection.status not in _ASSIGNMENT_IS_OVER:
                raise
        except InvalidInput as error:
            await self._refuse(work.active.assignment, error)
        finally:
            work.active.dropped.set()
            if not work.uploading:
                self._runner.wake()
            work.over.set()

    async def _refuse(self, assignment: SiteAssignment, error: InvalidInput) -> None:
        shared = self._runner.guard.shares_errors
        text = await self.object_to(self._info, error, shared=shared, final=True)
        if not self._info.takes_refusals:
            upload = write_upload(self._spool(), SiteReport(status="failed", problem=text))
            with anyio.move_on_after(_OBJECTING_SECONDS), suppress(RequestRejected):
                await self._transport.upload(assignment.id, upload, "failure", problem=text)
        if not isinstance(error, SiteRetired):
            raise RunDeclined(error)
        if self.retired is None:
            _log.warning("Retired in round %d: %s", assignment.round, error.message)
        self.retired = error

    async def _carry_out(self, work: _AssignmentTask) -> None:
        assignment = work.active.assignment
        guard, key = self._runner.guard, None
        if guard.noised and assignment.kind == "train":
            key = turn_key(self._info, assignment, guard.stages())
        if key and (kept := await self.in_thread(self._last_upload.get, key)):
            await self.in_thread((spool := self._spool()).write, kept)
            problem, details = "", {"repeat": True}
        else:
            (spool, problem), details = await self._perform(work.active, key), {}
        report, contents = await self.in_thread(_contents, spool)
        details |= await self.in_thread(self._runner.in_force, assignment) | contents
        what = _ANSWERS[assignment.kind] if report.status == "done" else "failure"
        work.uploading = True
        await self._transport.upload(assignment.id, spool, what, **details)
        round, kind = assignment.round, assignment.kind
        if report.status == "done":
            _log.info("Round %d: sent its %s, %d bytes.", round, what, spool.size)
        else:
            _log.warning("Round %d: %s %s: %s", round, kind, report.status, problem)

    async def _perform(self, active: ActiveAssignment, key: bytes | None) -> tuple[Spool, str]:
        """The upload, which is kept under `key`, and the whole text of any problem."""
        assignment = active.assignment
        await self._fetch("weights", assignment.weights)
        await self._fetch("announced", assignment.announced)
        making = self.thread.submit(self._runner.perform, active)
        done, path = Wakeup.after(making), f"orders/{assignment.id}/log"
        while not making.done() or len(active.points) > MAX_LOG_POINTS:
            await done.wait(_LOG_SECONDS)
            while len(active.points) > (MAX_LOG_POINTS if making.done() else 0):
                await self._transport.post(path, active.next_log(), round=assignment.round)
        local = making.result()
        assert local is not None
        report = structs.replace(local.report, log=active.next_log())
        spool = await self.in_thread(write_upload, self._spool(), report, local.tensors, local.base)
        if key and report.status == "done":
            await self.in_thread(self._last_upload.put, key, spool)
        return spool, local.problem

    async def _fetch(self, role: str, name: str | None) -> None:
        runner = self._runner
        if name is None or (held := runner.held[role].name) == name:
            return
        for base in (held, None):
            spool = await self._transport.download(name, base, runner.room, self._spool)
            try:
                await self.in_thread(runner.receive, role, name, spool)
                return
            except CodecError as error:
                problem = error
        raise RunFailed(f"The coordinator's {role} cannot be read. {problem}")

    def _spool(self) -> Spool:
        return Spool(self._spool_dir)


def _contents(upload: Spool) -> tuple[SiteReport, dict[str, Any]]:
    """An upload's report, and what the audit log tells of it. It is read from the bytes to send."""
    report, tensors = read_report(upload, upload.size)
    said = {
        "tensor_bytes": tensors.remaining,
        "examples": report.examples,
        "metrics": {split: named for split, named in report.metrics.items() if named},
        "progress_points": len(report.log.points) if report.log else 0,
        "extra_state_bytes": len(report.dynamic or b""),
        "problem": report.problem,
        "warnings": report.notices,
    }
    return report, {key: value for key, value in said.items() if value}


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
