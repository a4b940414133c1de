"""A site's connection to the coordinator, which repeats each request until it gets through."""

import hashlib
import logging
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from random import SystemRandom
from typing import Any, TypeVar

import anyio
import httpx
from anyio import to_thread
from msgspec import MsgspecError, msgpack

from fedcore.errors import InvalidInput, RunFailed
from fedcore_adapters.http.limits import SMALLEST_BODY
from fedcore_adapters.http.protocol import (
    MEDIA_TYPE,
    PROCESS_HEADER,
    VERSION,
    VERSION_HEADER,
    Poll,
    RequestRejected,
    RunInfo,
    Status,
)
from fedcore_adapters.http.site.audit import AuditLog
from fedcore_adapters.http.spool import Cursor, Spool, append, piece_of

T = TypeVar("T")

_log = logging.getLogger(__name__)
_jitter = SystemRandom()
_FIRST_PAUSE = 0.1
_SHORTEST_HOLD = 0.1
_SMALLEST_PIECE = SMALLEST_BODY // 8
_LARGEST_ANSWER = 256 << 20
_DOWNLOAD_PIECE = 1 << 20
_POSTS = {"terms": "poll", "poll": "poll", "join": "join", "log": "progress", "leave": "leave"}
"""What the audit log calls each route's messages."""


class _RetryableError(Exception):
    """A proxy's error, or a coordinator that is busy: worth another try."""

    def __init__(self, status: int, pause: float = 0.0) -> None:
        super().__init__(f"HTTP status {status}")
        self.status = status
        self.pause = pause


class CoordinatorLost(RunFailed):
    """It gave no answer for `patience`."""


class HttpTransport:
    """No body leaves before the audit log has it. Sending the same bytes again adds no entry."""

    def __init__(
        self, http: httpx.AsyncClient, token: str, patience: float | None, audit: AuditLog
    ) -> None:
        self._http = http
        self._audit = audit
        self._audited: dict[str, tuple[str, bytes]] = {}
        self._run: dict[str, str] = {}
        self._patience = patience
        self._headers = {
            "authorization": f"Bearer {token}",
            PROCESS_HEADER: secrets.token_hex(16),
            "content-type": MEDIA_TYPE,
            "accept-encoding": "identity",
        }
        self._met = False
        self._heard = time.monotonic()
        self._heartbeat = self._hold = 5.0
        self._piece = self._largest_piece = SMALLEST_BODY

    def agree(self, info: RunInfo) -> None:
        """Adopt the heartbeat and the request size of the run that is offered."""
        self._heartbeat = self._hold = info.heartbeat
        self._piece = self._largest_piece = info.body
        self._run = {"run": f"{info.run or info.session:.32} at {self._http.base_url}"}

    def rename(self) -> None:
        """Take a new process name, so that the coordinator does not repeat the last run's end."""
        self._headers[PROCESS_HEADER] = secrets.token_hex(16)
        self._run, self._heard = {}, time.monotonic()

    async def post(self, path: str, message: Any, answer: Any = None, **details: Any) -> Any:
        """`details` are for the audit log."""
        return await self._persist(lambda: self.post_once(path, message, answer, **details))

    async def post_once(self, path: str, message: Any, answer: Any = None, **details: Any) -> Any:
        body, what = msgpack.encode(message), _POSTS[path.rpartition("/")[2]]
        if self._audit.durable and self._audited.get(what) != (path, body):
            await to_thread.run_sync(self._record, what, [body], details)
            self._audited[what] = path, body
        return await self._call("POST", path, body, answer)

    async def poll(
        self, path: str, working: str | None, answer: Any, *, standing: bool = False
    ) -> Any:
        """A request that the coordinator holds until it has news."""

        async def attempt() -> Any:
            began = time.monotonic()
            try:
                found = await self.post_once(path, Poll(self._hold, working, standing), answer)
            except (httpx.ReadError, httpx.RemoteProtocolError, _RetryableError):
                # Something on the way may cut idle connections, so ask for shorter holds.
                if (lasted := time.monotonic() - began) > 2 * _SHORTEST_HOLD:
                    self._hold = min(self._hold, lasted / 2)
                raise
            self._hold = min(self._hold * 1.01, self._heartbeat)
            return found

        return await self._persist(attempt)

    async def download(
        self, name: str, base: str | None, limit: int, new_spool: Callable[[], Spool]
    ) -> Spool:
        spool, etag = new_spool(), ""

        async def attempt() -> bool:
            nonlocal spool, etag
            resume = {"range": f"bytes={spool.size}-", "if-range": etag} if spool.size else {}
            query = {} if base is None else {"base": base}
            response = await self._send("GET", f"tensors/{name}", None, query, resume)
            pending = bytearray()
            try:
                if response.status_code == 202:  # They are still being encoded.
                    await response.aread()
                    return False
                if response.status_code != 206:
                    spool, etag = new_spool(), response.headers.get("etag", "")
                async for data in response.aiter_bytes():
                    pending += data
                    self._heard = time.monotonic()
                    if spool.size + len(pending) > limit:
                        raise RunFailed("The coordinator sends more bytes than the model can need.")
                    if len(pending) >= _DOWNLOAD_PIECE:
                        await append(spool, pending, spool.size)
                        pending.clear()
                return True
            finally:
                await _close(response)
                await append(spool, pending, spool.size)

        while not await self._persist(attempt, lambda: spool.size):
            pass
        return spool

    async def upload(self, assignment: str, spool: Spool, what: str, **details: Any) -> None:
        name, arrived = secrets.token_hex(8), 0
        if self._audit.durable:
            pieces = iter(partial(Cursor(spool).read, _DOWNLOAD_PIECE), b"")
            await to_thread.run_sync(self._record, what, pieces, details)

        async def attempt() -> int:
            piece = await piece_of(spool, arrived, self._piece)
            query = {"upload": name, "offset": str(arrived), "size": str(spool.size)}
            try:
                total: int = await self._call("PUT", f"orders/{assignment}", piece, int, query)
            except (httpx.TransportError, _RetryableError) as error:
                # A piece counts whole or not at all, so a poor link needs small ones.
                self._piece = max(min(self._piece, len(piece)) // 2, _SMALLEST_PIECE)
                if isinstance(error, _RetryableError) and error.status == Status.TOO_LARGE:
                    self._largest_piece = self._piece
                raise
            self._piece = min(self._piece * 5 // 4, self._largest_piece)
            return total

        while arrived < spool.size:
            arrived = await self._persist(attempt)

    def _record(self, what: str, pieces: Iterable[bytes], details: dict[str, Any]) -> None:
        size, digest = 0, hashlib.sha256()
        for piece in pieces:
            size += len(piece)
            digest.update(piece)
        self._audit.append(what, size, digest.hexdigest(), self._run | details)

    async def _persist(
        self, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int
    ) -> T:
        """Try until it works, with pauses that grow while `progress` does not."""
        pause = _FIRST_PAUSE
        while True:
            before, least = progress(), 0.0
            try:
                return await attempt()
            except (httpx.TransportError, ssl.SSLError, _RetryableError) as error:
                self._give_up_if_hopeless(error)
                least = error.pause if isinstance(error, _RetryableError) else 0.0
                if progress() > before:
                    pause = _FIRST_PAUSE
                elif pause == _FIRST_PAUSE and not least:
                    _log.warning("No answer from %s (%r). Retrying.", self._http.base_url, error)
            await anyio.sleep(least + _jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, max(self._heartbeat, 2 * _FIRST_PAUSE))

    def _give_up_if_hopeless(self, error: Exception) -> None:
        url = self._http.base_url
        if not self._met and (cause := _tls_fault(error)):
            raise InvalidInput(
                f"TLS with {url} failed: {cause}. Check the address, and pass the coordinator's "
                "certificate authority as ca= (--ca), or the site's bundle. The certificate must "
                "name this host, as `fedcore credentials --hosts` makes it do."
            ) from None
        if self._patience is not None and time.monotonic() - self._heard > self._patience:
            raise CoordinatorLost(
                f"The coordinator at {url} gave no answer for patience={self._patience:g} "
                f"seconds ({error!r}). Check that it runs and can be reached, and join again."
            ) from None

    async def _call(
        self, method: str, path: str, body: bytes, answer: Any, query: dict[str, str] | None = None
    ) -> Any:
        content = await _read(await self._send(method, path, body, query, {}), _LARGEST_ANSWER)
        try:
            return msgpack.decode(content, type=answer)
        except (MsgspecError, UnicodeError, RecursionError) as error:
            raise RunFailed(
                f"The coordinator's answer to {path} is not of protocol {VERSION}: {error}."
            ) from None

    async def _send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        query: dict[str, str] | None,
        headers: dict[str, str],
    ) -> httpx.Response:
        """The coordinator's answer, still to be read, unless that is a refusal."""
        request = self._http.build_request(
            method,
            f"v{VERSION}/{path}",
            content=body,
            params=query,
            headers=self._headers | headers,
            timeout=max(4 * self._heartbeat, 2.0),
        )
        response = await self._http.send(request, stream=True)
        status, ours = response.status_code, VERSION_HEADER in response.headers
        if ours:
            self._met, self._heard = True, time.monotonic()
            if response.is_success:
                return response
        text = (await _read(response, 1 << 16)).decode(errors="replace")[:500]
        if status in (Status.TOO_SLOW, Status.TOO_MANY):
            raise _RetryableError(status, pause=1.0)
        if ours and status < 500 and status != Status.NO_SUCH_ROUTE:
            raise RequestRejected(status, text)
        if (ours or not self._met) and status < 500:
            raise InvalidInput(
                f"{self._http.base_url} is not a fedcore coordinator: it answers with HTTP status "
                f"{status}. Check the address, with the prefix that the app is mounted under."
            )
        raise _RetryableError(status)


async def _read(response: httpx.Response, limit: int) -> bytearray:
    content = bytearray()
    try:
        async for data in response.aiter_bytes():
            content += data
            if len(content) > limit:
                break
    finally:
        await _close(response)
    return content


async def _close(response: httpx.Response) -> None:
    with anyio.CancelScope(shield=True):
        await response.aclose()


def _tls_fault(error: BaseException | None) -> str | None:
    """What is wrong with a certificate, as opposed to a connection that merely broke."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return error.verify_message
        reason = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
        if reason and ("ALERT" in reason or reason == "WRONG_VERSION_NUMBER"):
            return str(reason).lower().replace("_", " ")
        error = error.__cause__ or error.__context__
    return None
