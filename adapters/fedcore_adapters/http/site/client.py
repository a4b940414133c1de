"""A site's part in a run: one poll is always open, and at most one assignment is in hand."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.errors import CodecError, InvalidInput, RunFailed
from fedcore.executors import Wakeup
from fedcore.weights import Weights
from fedcore_adapters.http.payloads import write_upload
from fedcore_adapters.http.protocol import (
    MAX_LOG_POINTS,
    MAX_PROBLEM_LENGTH,
    Instruction,
    Join,
    ProgressBatch,
    RequestRejected,
    RunEnded,
    RunInfo,
    SiteAssignment,
    Status,
    Wait,
)
from fedcore_adapters.http.site.runner import ActiveAssignment, SiteRunner
from fedcore_adapters.http.site.transport import HttpTransport
from fedcore_adapters.http.spool import Spool, outcome_of

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LOG_SECONDS = 0.5
_LEAVING_SECONDS = 1.0
_ASSIGNMENT_IS_OVER = (Status.UNWANTED, Status.JOIN_FIRST)
_REJECTIONS = (Status.TOO_LARGE, Status.REJECTED)


class Participation(Struct, frozen=True, kw_only=True):
    """What `join` returns."""

    client: ClientId | None
    """The site's name; None if the run was over before it came."""
    rounds: int
    reason: str
    weights: Weights | None
    """The run's final weights, if the site was there at its end."""
    stored: Weights | None = None
    """`weights` as the run stores them, with each tied tensor once."""


class _AssignmentTask:
    def __init__(self, assignment: SiteAssignment) -> None:
        self.active = ActiveAssignment(assignment)
        self.scope = anyio.CancelScope()
        self.over = anyio.Event()
        self.uploading = False
        self.logged = 0

    def next_log(self) -> ProgressBatch:
        points = self.active.points
        log = ProgressBatch(
            self.logged, [points.popleft() for _ in range(min(len(points), MAX_LOG_POINTS))]
        )
        self.logged += len(log.points)
        return log


class SiteClient:
    def __init__(
        self, transport: HttpTransport, runner: SiteRunner, spool_dir: Path | None
    ) -> None:
        self._transport = transport
        self._runner = runner
        self._spool_dir = spool_dir
        self._thread = ThreadPoolExecutor(1, "fedcore-site")
        self._client: ClientId | None = None

    async def take_part(self) -> Participation:
        try:
            end, stored = await self._until_the_end()
        except RequestRejected as rejection:
            raise InvalidInput(f"The coordinator refuses this site. {rejection}") from None
        finally:
            with anyio.CancelScope(shield=True):
                await self._leave()
        if end.reason == "failed":
            raise RunFailed("The run failed at the coordinator. Its log says why.")
        return Participation(
            client=self._client,
            rounds=end.rounds,
            reason=end.reason,
            stored=stored,
            weights=stored and self._runner.state_dict(stored),
        )

    async def _until_the_end(self) -> tuple[RunEnded, Weights | None]:
        while True:
            answer = await self._transport.poll("terms", None, RunInfo | Wait | RunEnded)
            if isinstance(answer, RunEnded):
                return answer, None
            if isinstance(answer, RunInfo):
                try:
                    await self._join(answer)
                    end = await self._serve()
                    return end, await self._final_weights(end)
                except RequestRejected as rejection:
                    if rejection.status != Status.JOIN_FIRST:
                        raise

    async def _join(self, info: RunInfo) -> None:
        self._transport.agree(info)
        try:
            await self._in_thread(self._runner.prepare, info)
        except InvalidInput as error:
            with suppress(Exception):  # The mismatch matters more than word of it getting through.
                objection = str(error)[: MAX_PROBLEM_LENGTH // 10]
                await self._transport.post_once("join", Join(info.session, objection))
            raise
        await self._transport.post("join", Join(info.session))
        self._client = info.client
        _log.info("Joined as %r.", info.client)

    async def _serve(self) -> RunEnded:
        try:
            async with anyio.create_task_group() as tasks:
                end = await self._follow_instructions(tasks)
        except ExceptionGroup as group:
            raise _first(group) from None
        return end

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
                with anyio.move_on_after(_LEAVING_SECONDS if work.uploading else 0):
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
        finally:
            work.active.dropped.set()
            if not work.uploading:
                self._runner.wake()
            work.over.set()

    async def _carry_out(self, work: _AssignmentTask) -> None:
        assignment = work.active.assignment
        await self._fetch("weights", assignment.weights)
        await self._fetch("announced", assignment.announced)
        making = self._thread.submit(self._runner.perform, work.active)
        done = Wakeup.after(making)
        while not making.done() or len(work.active.points) > MAX_LOG_POINTS:
            await done.wait(_LOG_SECONDS)
            while len(work.active.points) > (MAX_LOG_POINTS if making.done() else 0):
                await self._transport.post(f"orders/{assignment.id}/log", work.next_log())
        local = making.result()
        assert local is not None
        report = structs.replace(local.report, log=work.next_log())
        spool = await self._in_thread(
            write_upload, self._spool(), report, local.tensors, local.base
        )
        del local, making  # The upload may take long, and needs no tensors.
        work.uploading = True
        await self._transport.upload(assignment.id, spool)
        if report.status == "done":
            _log.info("Round %d: sent %s, %d bytes.", assignment.round, assignment.kind, spool.size)
        else:
            _log.warning(
                "Round %d: %s %s: %s",
                assignment.round,
                assignment.kind,
                report.status,
                report.problem,
            )

    async def _fetch(self, slot: str, name: str | None) -> None:
        runner = self._runner
        if name is None or (held := runner.held[slot].name) == name:
            return
        for base in (held, None):
            spool = await self._transport.download(name, base, runner.room, self._spool)
            try:
                await self._in_thread(runner.receive, slot, name, spool)
                return
            except CodecError as error:
                problem = error
        raise RunFailed(f"The coordinator's {slot} cannot be read. {problem}")

    async def _final_weights(self, end: RunEnded) -> Weights | None:
        self._thread.submit(self._runner.close)  # The worker's memory is free for the download.
        try:
            await self._fetch("weights", end.weights)
        except RequestRejected:
            return None
        held = self._runner.held["weights"]
        return held.tensors if end.weights is not None else None

    async def _leave(self) -> None:
        closing = self._thread.submit(self._runner.close)
        self._thread.shutdown(wait=False)
        if self._client is not None:
            with anyio.move_on_after(_LEAVING_SECONDS), suppress(Exception):
                await self._transport.post_once("leave", None)
        await outcome_of(closing)

    def _spool(self) -> Spool:
        return Spool(self._spool_dir)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await outcome_of(self._thread.submit(function, *arguments))


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
