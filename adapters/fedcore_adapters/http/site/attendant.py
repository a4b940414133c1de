"""A site's part in a run: one poll is always open, and at most one order is in hand."""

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
from fedcore.weights import Weights
from fedcore_adapters.http.bell import Bell, outcome_of
from fedcore_adapters.http.parcels import write_upload
from fedcore_adapters.http.protocol import (
    MAX_LOG_POINTS,
    MAX_PROBLEM_LENGTH,
    End,
    Instruction,
    Join,
    Log,
    Offer,
    Order,
    Refusal,
    Status,
    Stay,
)
from fedcore_adapters.http.site.link import Link
from fedcore_adapters.http.site.workshop import Turn, Workshop
from fedcore_adapters.http.spool import Spool

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LOG_SECONDS = 0.5
_PARTING_SECONDS = 1.0
_ORDER_IS_OVER = (Status.UNWANTED, Status.JOIN_FIRST)
_REJECTIONS = (Status.TOO_LARGE, Status.REJECTED)


class Participation(Struct, frozen=True, kw_only=True):
    """What `join` returns."""

    client: ClientId | None
    """The site's name; None if the run was over before it came."""
    rounds: int
    reason: str
    weights: Weights | None
    """The run's final weights, if the site was there at its end."""


class _Work:
    def __init__(self, order: Order) -> None:
        self.turn = Turn(order)
        self.scope = anyio.CancelScope()
        self.over = anyio.Event()
        self.uploading = False
        self.logged = 0

    def next_log(self) -> Log:
        points = self.turn.points
        log = Log(self.logged, [points.popleft() for _ in range(min(len(points), MAX_LOG_POINTS))])
        self.logged += len(log.points)
        return log


class Attendant:
    def __init__(self, link: Link, workshop: Workshop, spool_dir: Path | None) -> None:
        self._link = link
        self._workshop = workshop
        self._spool_dir = spool_dir
        self._thread = ThreadPoolExecutor(1, "fedcore-site")
        self._client: ClientId | None = None

    async def attend(self) -> Participation:
        try:
            end, weights = await self._until_the_end()
        except Refusal as refusal:
            raise InvalidInput(f"The coordinator refuses this site. {refusal}") from None
        finally:
            with anyio.CancelScope(shield=True):
                await self._part()
        if end.reason == "failed":
            raise RunFailed("The run failed at the coordinator. Its log says why.")
        return Participation(
            client=self._client, rounds=end.rounds, reason=end.reason, weights=weights
        )

    async def _until_the_end(self) -> tuple[End, Weights | None]:
        while True:
            answer = await self._link.poll("terms", None, Offer | Stay | End)
            if isinstance(answer, End):
                return answer, None
            if isinstance(answer, Offer):
                try:
                    await self._sign(answer)
                    end = await self._serve()
                    return end, await self._final_weights(end)
                except Refusal as refusal:
                    if refusal.status != Status.JOIN_FIRST:
                        raise

    async def _sign(self, offer: Offer) -> None:
        self._link.agree(offer)
        try:
            await self._in_thread(self._workshop.prepare, offer)
        except InvalidInput as error:
            with suppress(Exception):  # The mismatch matters more than word of it getting through.
                objection = str(error)[: MAX_PROBLEM_LENGTH // 10]
                await self._link.post_once("join", Join(offer.session, objection))
            raise
        await self._link.post("join", Join(offer.session))
        self._client = offer.client
        _log.info("Joined as %r.", offer.client)

    async def _serve(self) -> End:
        try:
            async with anyio.create_task_group() as tasks:
                end = await self._follow_orders(tasks)
        except ExceptionGroup as group:
            raise _first(group) from None
        return end

    async def _follow_orders(self, tasks: TaskGroup) -> End:
        work: _Work | None = None
        while True:
            working = None if work is None else work.turn.order.id
            instruction = await self._link.poll("poll", working, Instruction)
            if isinstance(instruction, Stay):
                continue
            if work is not None:
                # The next order can overtake the answer to an upload. Cancelling that would cost
                # a connection.
                with anyio.move_on_after(_PARTING_SECONDS if work.uploading else 0):
                    await work.over.wait()
                work.scope.cancel()
                await work.over.wait()
            if isinstance(instruction, End):
                return instruction
            work = _Work(instruction) if isinstance(instruction, Order) else None
            if work is not None:
                tasks.start_soon(self._work_on, work)

    async def _work_on(self, work: _Work) -> None:
        try:
            with work.scope:
                await self._carry_out(work)
        except Refusal as refusal:
            if refusal.status in _REJECTIONS:
                _log.warning("Round %d: %s", work.turn.order.round, refusal)
            elif refusal.status not in _ORDER_IS_OVER:
                raise
        finally:
            work.turn.dropped.set()
            if not work.uploading:
                self._workshop.wake()
            work.over.set()

    async def _carry_out(self, work: _Work) -> None:
        order = work.turn.order
        await self._fetch("weights", order.weights)
        await self._fetch("announced", order.announced)
        making = self._thread.submit(self._workshop.perform, work.turn)
        done = Bell.after(making)
        while not making.done() or len(work.turn.points) > MAX_LOG_POINTS:
            await done.wait(_LOG_SECONDS)
            while len(work.turn.points) > (MAX_LOG_POINTS if making.done() else 0):
                await self._link.post(f"orders/{order.id}/log", work.next_log())
        made = making.result()
        assert made is not None
        report = structs.replace(made.report, log=work.next_log())
        spool = await self._in_thread(write_upload, self._spool(), report, made.tensors, made.base)
        del made, making  # The upload may take long, and needs no tensors.
        work.uploading = True
        await self._link.upload(order.id, spool)
        if report.status == "done":
            _log.info("Round %d: sent %s, %d bytes.", order.round, order.kind, spool.size)
        else:
            _log.warning(
                "Round %d: %s %s: %s", order.round, order.kind, report.status, report.problem
            )

    async def _fetch(self, slot: str, name: str | None) -> None:
        workshop = self._workshop
        if name is None or (held := workshop.held[slot].name) == name:
            return
        for base in (held, None):
            spool = await self._link.download(name, base, workshop.room, self._spool)
            try:
                await self._in_thread(workshop.receive, slot, name, spool)
                return
            except CodecError as error:
                problem = error
        raise RunFailed(f"The coordinator's {slot} cannot be read. {problem}")

    async def _final_weights(self, end: End) -> Weights | None:
        self._thread.submit(self._workshop.close)  # The worker's memory is free for the download.
        try:
            await self._fetch("weights", end.weights)
        except Refusal:
            return None
        held = self._workshop.held["weights"]
        return held.tensors if end.weights is not None else None

    async def _part(self) -> None:
        closing = self._thread.submit(self._workshop.close)
        self._thread.shutdown(wait=False)
        if self._client is not None:
            with anyio.move_on_after(_PARTING_SECONDS), suppress(Exception):
                await self._link.post_once("leave", None)
        await outcome_of(closing)

    def _spool(self) -> Spool:
        return Spool(self._spool_dir)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await outcome_of(self._thread.submit(function, *arguments))


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
