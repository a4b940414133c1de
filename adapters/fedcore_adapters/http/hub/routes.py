"""The routes of `protocol`. Disks and codecs are used from threads: the loop is the host's."""

import re
import time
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
from fedcore_adapters.http.bell import Bell, outcome_of
from fedcore_adapters.http.hub.dispatch import unwanted
from fedcore_adapters.http.hub.errands import Errand, Upload
from fedcore_adapters.http.hub.gate import HOLDER, body_too_large
from fedcore_adapters.http.hub.lobby import Lobby
from fedcore_adapters.http.hub.session import House, SiteSession
from fedcore_adapters.http.hub.shelf import Parcel
from fedcore_adapters.http.parcels import read_report
from fedcore_adapters.http.protocol import (
    MEDIA_TYPE,
    SEAT_HEADER,
    VERSION,
    Join,
    Log,
    Offer,
    Poll,
    Refusal,
    Status,
    Stay,
)
from fedcore_adapters.http.spool import Spool, append, piece_of

T = TypeVar("T")

_PIECE = 1 << 20
_UNCACHED = {"cache-control": "no-store"}


class SiteRoutes:
    def __init__(self, house: House, lobby: Lobby) -> None:
        self._limits = house.limits
        self._heartbeat = house.timing.heartbeat
        self._lobby = lobby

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
        raise Refusal(
            Status.OTHER_PROTOCOL,
            f"The site speaks protocol {request.path_params['version']}, and the coordinator "
            f"protocol {VERSION}. Use the same release of fedcore on both.",
        )

    async def terms(self, request: Request) -> Response:
        client, holder = _caller(request)
        poll = await self._message(request, Poll)
        found = await self._held(request, poll, partial(self._lobby.enter, client, holder))
        if not isinstance(found, SiteSession):
            return _reply(found)
        found.dispatch.check_member(client)
        return _reply(
            Offer(
                session=found.dispatch.id,
                client=client,
                terms=found.site_terms,
                heartbeat=self._heartbeat,
                body=self._limits.body,
            )
        )

    async def join(self, request: Request) -> Response:
        client, holder = _caller(request)
        join = await self._message(request, Join)
        self._lobby.current().dispatch.join(client, holder, join)
        return _reply(None)

    async def leave(self, request: Request) -> Response:
        client, holder = _caller(request)
        self._lobby.current().dispatch.leave(client, holder)
        return _reply(None)

    async def poll(self, request: Request) -> Response:
        client, holder = _caller(request)
        poll = await self._message(request, Poll)
        instruct = partial(self._lobby.current().dispatch.instruct, client, holder, poll.working)
        return _reply(await self._held(request, poll, instruct))

    async def log(self, request: Request) -> Response:
        session, errand = self._errand(request)
        session.dispatch.log(errand, await self._message(request, Log))
        return _reply(None)

    async def download(self, request: Request) -> Response:
        client, holder = _caller(request)
        session, name = self._lobby.current(), request.path_params["name"]
        session.dispatch.fetching(client, holder, name)
        encoding = session.shelf.parcel(name, request.query_params.get("base"))
        if encoding is None:
            raise unwanted()
        try:
            parcel = await outcome_of(encoding, min(self._heartbeat, 1.0))
        except TimeoutError:
            return Response(status_code=202, headers=_UNCACHED)
        except CancelledError:
            raise unwanted() from None
        return _Download(
            parcel,
            _resume_at(request, parcel),
            self._limits.stall,
            lambda: session.dispatch.fetching(client, holder, name),
        )

    async def upload(self, request: Request) -> Response:
        session, errand = self._errand(request)
        name = request.query_params.get("upload", "")[:64]
        offset, size = _count(request, "offset"), _count(request, "size")
        if size > (most := session.update_bytes + self._limits.report):
            error = InvalidUpdate(f"it has {size:,} bytes, and Limits allows {most:,}")
            raise _rejection(session, errand, error, Status.TOO_LARGE)
        piece = await self._body(request)
        if offset + len(piece) > size:
            raise Refusal(Status.MALFORMED, "The piece goes past the upload's end.")
        upload = errand.upload
        if upload is None or (upload.name, upload.size) != (name, size):
            upload = errand.upload = Upload(name, size, session.new_spool())
        try:
            await append(upload.spool, piece, offset)
        except OSError as error:
            problem = f"the coordinator cannot store the upload: {error.strerror}"
            session.dispatch.deliver(errand, errand.fail(problem))
            raise unwanted() from None
        errand.moved = time.monotonic()
        if upload.spool.size == size and upload.spool.fits_memory():
            _complete(session, errand, upload.spool)
        elif upload.spool.size == size:
            await to_thread.run_sync(_complete, session, errand, upload.spool)
        return _reply(upload.spool.size)

    def _errand(self, request: Request) -> tuple[SiteSession, Errand]:
        client, holder = _caller(request)
        session = self._lobby.current()
        return session, session.dispatch.errand(client, holder, request.path_params["order"])

    async def _held(
        self, request: Request, poll: Poll, ask: Callable[[Bell | None], T | None]
    ) -> T | Stay:
        """The answer, as soon as there is one within the hold."""
        if (answer := ask(bell := Bell())) is None:
            hold = min(poll.hold, self._heartbeat)
            if await _while_connected(request.receive, lambda: bell.wait(hold)):
                answer = ask(None)
        return Stay() if answer is None else answer

    async def _message(self, request: Request, kind: type[T]) -> T:
        try:
            return msgpack.decode(await self._body(request), type=kind)
        except (MsgspecError, UnicodeError, RecursionError) as error:
            raise Refusal(Status.MALFORMED, f"Not a {kind.__name__}: {error!s:.200}") from None

    async def _body(self, request: Request) -> bytearray:
        """The whole body. One that is cut short is never used."""
        body = bytearray()
        while True:
            with anyio.move_on_after(self._limits.stall) as waiting:
                message = await request.receive()
            if waiting.cancelled_caught or message["type"] != "http.request":
                raise Refusal(Status.TOO_SLOW, "The request's body stopped before its end.")
            body += message.get("body", b"")
            if len(body) > self._limits.body:
                raise body_too_large(self._limits)
            if not message.get("more_body"):
                return body


class _Download(Response):
    def __init__(self, parcel: Parcel, start: int, stall: float, check: Callable[[], None]) -> None:
        size = parcel.spool.size
        headers = {"etag": parcel.etag, "content-length": str(size - start), **_UNCACHED}
        headers["x-accel-buffering"] = "no"  # Or nginx would copy it to disk, for each site.
        if start:
            headers["content-range"] = f"bytes {start}-{size - 1}/{size}"
        super().__init__(None, 206 if start else 200, headers, "application/octet-stream")
        self._spool, self._start, self._stall, self._check = parcel.spool, start, stall, check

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
        except (Refusal, OSError):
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


def _complete(session: SiteSession, errand: Errand, spool: Spool) -> None:
    limits = session.house.limits
    try:
        report, cursor = read_report(spool, limits.report)
        outcome = errand.judge(report, cursor.remaining, session.terms, limits)
    except InvalidUpdate as error:
        raise _rejection(session, errand, error, Status.REJECTED) from None
    if report.log is not None:
        session.dispatch.log(errand, report.log)
    session.dispatch.deliver(errand, outcome, cursor if outcome.size else None)


def _rejection(session: SiteSession, errand: Errand, error: InvalidUpdate, status: int) -> Refusal:
    session.dispatch.deliver(errand, errand.refuse(error))
    return Refusal(status, f"The update is rejected: {error}.")


def _caller(request: Request) -> tuple[ClientId, str]:
    """The site that the token stands for, and the process that calls."""
    client: ClientId | None = request.scope[HOLDER].client
    if client is None:
        raise Refusal(Status.FORBIDDEN, "This route needs a site's token.")
    return client, request.headers.get(SEAT_HEADER, "")[:64]


def _count(request: Request, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query_params.get(name, "")):
        raise Refusal(Status.MALFORMED, f"?{name}= must be a number of bytes.")
    return int(text)


def _resume_at(request: Request, parcel: Parcel) -> int:
    wanted = re.fullmatch(r"bytes=([0-9]{1,18})-", request.headers.get("range", ""))
    start = int(wanted[1]) if wanted and request.headers.get("if-range") == parcel.etag else 0
    return start if start < parcel.spool.size else 0


def _reply(message: Any) -> Response:
    return Response(msgpack.encode(message), headers=_UNCACHED, media_type=MEDIA_TYPE)
