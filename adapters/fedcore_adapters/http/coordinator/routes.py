"""The routes of `protocol`. Disks and codecs are used from threads: the loop is the host's."""

import re
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio import to_thread
from msgspec import MsgspecError, msgpack
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fedcore.clients import ClientId
from fedcore.errors import InvalidUpdate
from fedcore.executors import Wakeup
from fedcore_adapters.http.coordinator.auth import CALLER, body_too_large
from fedcore_adapters.http.coordinator.downloads import EncodedTensors
from fedcore_adapters.http.coordinator.pending import PendingAssignment
from fedcore_adapters.http.coordinator.queues import unwanted
from fedcore_adapters.http.coordinator.registry import SessionRegistry
from fedcore_adapters.http.coordinator.session import CoordinatorConfig, SiteSession
from fedcore_adapters.http.payloads import read_report
from fedcore_adapters.http.protocol import (
    MEDIA_TYPE,
    PROCESS_HEADER,
    VERSION,
    Join,
    Poll,
    ProgressBatch,
    RequestRejected,
    RunInfo,
    Status,
    Wait,
)
from fedcore_adapters.http.spool import Spool, append, outcome_of, piece_of

T = TypeVar("T")

_PIECE = 1 << 20
_UNCACHED = {"cache-control": "no-store"}


class SiteRoutes:
    def __init__(self, config: CoordinatorConfig, registry: SessionRegistry) -> None:
        self._limits = config.limits
        self._heartbeat = config.timing.heartbeat
        self._registry = registry

    def table(self) -> list[Route]:
        return [
            Route("/v1/poll", self.poll, methods=["POST"]),
            Route("/v1/tensors/{name}", self.download, methods=["GET"]),
            Route("/v1/orders/{order}", self.upload, methods=["PUT"]),
            Route("/v1/orders/{order}/log", self.log, methods=["POST"]),
            Route("/v1/terms", self.terms, methods=["POST"]),
            Route("/v1/join", self.join, methods=["POST"]),
            Route("/v1/leave", self.leave, methods=["POST"]),
            Route("/v{version:int}/terms", self.other_protocol, methods=["POST"]),
        ]

    async def other_protocol(self, request: Request) -> Response:
        raise RequestRejected(
            Status.OTHER_PROTOCOL,
            f"The site speaks protocol {request.path_params['version']}, and the coordinator "
            f"protocol {VERSION}. Use the same release of fedcore on both.",
        )

    async def terms(self, request: Request) -> Response:
        client, process = _caller(request)
        poll = await self._message(request, Poll)
        enter = partial(self._registry.enter, client, process, standing=poll.standing)
        found = await self._held(request, poll, enter)
        if not isinstance(found, SiteSession):
            return _reply(found)
        found.queues.check_member(client)
        return _reply(
            RunInfo(
                session=found.queues.id,
                client=client,
                terms=found.site_terms,
                heartbeat=self._heartbeat,
                body=self._limits.body,
                takes_notices=found.terms.client_metrics,
                takes_refusals=True,
                run=found.run_id,
                description=found.description,
                config=found.latest_config,
            )
        )

    async def join(self, request: Request) -> Response:
        client, process = _caller(request)
        join = await self._message(request, Join)
        self._registry.current().queues.join(client, process, join)
        return _reply(None)

    async def leave(self, request: Request) -> Response:
        client, process = _caller(request)
        self._registry.current().queues.leave(client, process)
        return _reply(None)

    async def poll(self, request: Request) -> Response:
        client, process = _caller(request)
        poll = await self._message(request, Poll)
        instruct = partial(self._registry.current().queues.instruct, client, process, poll.working)
        return _reply(await self._held(request, poll, instruct))

    async def log(self, request: Request) -> Response:
        session, pending = self._pending(request)
        session.queues.log(pending, await self._message(request, ProgressBatch))
        return _reply(None)

    async def download(self, request: Request) -> Response:
        client, process = _caller(request)
        session, name = self._registry.current(), request.path_params["name"]
        session.queues.fetching(client, process, name)
        encoding = session.downloads.encoded(name, request.query_params.get("base"))
        if encoding is None:
            raise unwanted()
        try:
            encoded = await outcome_of(encoding, min(self._heartbeat, 1.0))
        except TimeoutError:
            return Response(status_code=202, headers=_UNCACHED)
        except CancelledError:
            raise unwanted() from None
        return _Download(
            encoded,
            _resume_at(request, encoded),
            self._limits.stall,
            lambda: session.queues.fetching(client, process, name),
        )

    async def upload(self, request: Request) -> Response:
        session, pending = self._pending(request)
        name = request.query_params.get("upload", "")[:64]
        offset, size = _count(request, "offset"), _count(request, "size")
        if size > (most := session.update_bytes + self._limits.report):
            error = InvalidUpdate(f"it has {size:,} bytes, and Limits allows {most:,}")
            raise _rejection(session, pending, error, Status.TOO_LARGE)
        piece = await self._body(request)
        if offset + len(piece) > size:
            raise RequestRejected(Status.MALFORMED, "The piece goes past the upload's end.")
        spool = session.queues.upload(pending, name, size, session.new_spool())
        try:
            await append(spool, piece, offset)
        except OSError as error:
            problem = f"the coordinator cannot store the upload: {error.strerror}"
            session.queues.deliver(pending, pending.fail(problem))
            raise unwanted() from None
        if spool.size == size and spool.fits_memory():
            _complete(session, pending, spool)
        elif spool.size == size:
            await to_thread.run_sync(_complete, session, pending, spool)
        return _reply(spool.size)

    def _pending(self, request: Request) -> tuple[SiteSession, PendingAssignment]:
        client, process = _caller(request)
        session = self._registry.current()
        return session, session.queues.pending(client, process, request.path_params["order"])

    async def _held(
        self, request: Request, poll: Poll, ask: Callable[[Wakeup | None], T | None]
    ) -> T | Wait:
        """The answer, as soon as there is one within the hold."""
        if (answer := ask(wakeup := Wakeup())) is None:
            hold = min(poll.hold, self._heartbeat)
            if await _while_connected(request.receive, lambda: wakeup.wait(hold)):
                answer = ask(None)
        return Wait() if answer is None else answer

    async def _message(self, request: Request, kind: type[T]) -> T:
        try:
            return msgpack.decode(await self._body(request), type=kind)
        except (MsgspecError, UnicodeError, RecursionError) as error:
            raise RequestRejected(
                Status.MALFORMED, f"Not a {kind.__name__}: {error!s:.200}"
            ) from None

    async def _body(self, request: Request) -> bytearray:
        """The whole body. One that is cut short is never used."""
        body = bytearray()
        while True:
            with anyio.move_on_after(self._limits.stall) as waiting:
                message = await request.receive()
            if waiting.cancelled_caught or message["type"] != "http.request":
                raise RequestRejected(Status.TOO_SLOW, "The request's body stopped before its end.")
            body += message.get("body", b"")
            if len(body) > self._limits.body:
                raise body_too_large(self._limits)
            if not message.get("more_body"):
                return body


class _Download(Response):
    def __init__(
        self, encoded: EncodedTensors, start: int, stall: float, check: Callable[[], None]
    ) -> None:
        size = encoded.spool.size
        headers = {"etag": encoded.etag, "content-length": str(size - start), **_UNCACHED}
        headers["x-accel-buffering"] = "no"  # Or nginx would copy it to disk, for each site.
        if start:
            headers["content-range"] = f"bytes {start}-{size - 1}/{size}"
        super().__init__(None, 206 if start else 200, headers, "application/octet-stream")
        self._spool, self._start, self._stall, self._check = encoded.spool, start, stall, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        await _while_connected(receive, lambda: self._stream(send))

    async def _stream(self, send: Send) -> None:
        size = self._spool.size
        try:
            for offset in range(self._start, size, _PIECE):
                self._check()
                body = await piece_of(self._spool, offset, _PIECE)
                more = offset + _PIECE < size
                with anyio.fail_after(self._stall):
                    await send({"type": "http.response.body", "body": body, "more_body": more})
        except (RequestRejected, OSError):
            return  # The server cuts an unfinished answer, and the site's next request learns why.


async def _while_connected(receive: Receive, action: Callable[[], Awaitable[None]]) -> bool:
    """Run `action`, and say whether it came to its end before the caller hung up."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    finished = False
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listen)
        await action()
        finished = True
        tasks.cancel_scope.cancel()
    return finished


def _complete(session: SiteSession, pending: PendingAssignment, spool: Spool) -> None:
    limits = session.config.limits
    try:
        report, cursor = read_report(spool, limits.report)
        outcome = pending.judge(report, cursor.remaining, session.terms, limits)
    except InvalidUpdate as error:
        raise _rejection(session, pending, error, Status.REJECTED) from None
    if report.log is not None:
        session.queues.log(pending, report.log)
    session.queues.deliver(pending, outcome, cursor if outcome.size else None)


def _rejection(
    session: SiteSession, pending: PendingAssignment, error: InvalidUpdate, status: int
) -> RequestRejected:
    session.queues.deliver(pending, pending.refuse(error))
    return RequestRejected(status, f"The update is rejected: {error}.")


def _caller(request: Request) -> tuple[ClientId, str]:
    """The site that the token stands for, and the process that calls."""
    client: ClientId | None = request.scope[CALLER].client
    if client is None:
        raise RequestRejected(Status.FORBIDDEN, "This route needs a site's token.")
    return client, request.headers.get(PROCESS_HEADER, "")[:64]


def _count(request: Request, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query_params.get(name, "")):
        raise RequestRejected(Status.MALFORMED, f"?{name}= must be a number of bytes.")
    return int(text)


def _resume_at(request: Request, encoded: EncodedTensors) -> int:
    wanted = re.fullmatch(r"bytes=([0-9]{1,18})-", request.headers.get("range", ""))
    start = int(wanted[1]) if wanted and request.headers.get("if-range") == encoded.etag else 0
    return start if start < encoded.spool.size else 0


def _reply(message: Any) -> Response:
    return Response(msgpack.encode(message), headers=_UNCACHED, media_type=MEDIA_TYPE)
