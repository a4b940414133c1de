"""The checks that every request passes before a route sees it."""

import binascii
import time
from base64 import b64decode
from collections import defaultdict
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedcore_adapters.http.addresses import as_address
from fedcore_adapters.http.coordinator.token_store import Caller, TokenStore
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.protocol import VERSION, VERSION_HEADER, RequestRejected, Status

CALLER = "fedcore.holder"
"""The key of the caller's `Caller` in the request's scope."""
CERTIFIED = "fedcore.certified"
"""Under mutual TLS, the key in the scope of the names on the caller's certificate."""

_STAMP = [(VERSION_HEADER.encode(), str(VERSION).encode())]


@dataclass(slots=True)
class _Usage:
    under_way: int = 0
    paid_until: float = 0.0
    """When the requests so far would have ended, had they come at the allowed rate."""


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, token_store: TokenStore, limits: Limits, insecure: bool
    ) -> None:
        self._app = app
        self._tokens = token_store
        self._limits = limits
        self._insecure = insecure
        self._usage: defaultdict[Caller, _Usage] = defaultdict(_Usage)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        started = False

        async def stamp(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message = {**message, "headers": [*message.get("headers", ()), *_STAMP]}
            await send(message)

        try:
            await self._serve(scope, receive, stamp)
        except RequestRejected as rejection:
            if not started:
                await _answer(rejection)(scope, receive, stamp)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._require_tls(scope)
        caller = self._tokens.caller_of(_token(headers))
        if caller is None:
            raise _unknown_token()
        _require_role(caller, scope)
        usage = self._admit(caller)
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 20 or int(length) > self._limits.body):
            raise body_too_large(self._limits)

        async def unless_revoked(message: Message) -> None:
            if not self._tokens.valid(caller):
                raise _unknown_token()
            await send(message)

        usage.under_way += 1
        try:
            await self._app({**scope, CALLER: caller}, receive, unless_revoked)
        finally:
            usage.under_way -= 1

    def _require_tls(self, scope: Scope) -> None:
        local = as_address((scope.get("server") or ("",))[0])  # None for a Unix socket.
        if scope.get("scheme") != "https" and local and not (local.is_loopback or self._insecure):
            raise RequestRejected(
                Status.FORBIDDEN,
                "Plain HTTP is refused beyond loopback. Use TLS, or Coordinator(insecure=True) "
                "behind a proxy that ends TLS.",
            )

    def _admit(self, caller: Caller) -> _Usage:
        limits, usage, now = self._limits, self._usage[caller], time.monotonic()
        most = limits.watchers if caller.client is None else limits.requests
        if usage.under_way >= most:
            raise RequestRejected(
                Status.TOO_MANY, f"This token has {most} requests under way already."
            )
        if usage.paid_until > now + 1:
            raise RequestRejected(
                Status.TOO_MANY, f"A token may make {limits.rate:g} requests a second."
            )
        usage.paid_until = max(usage.paid_until, now) + 1 / limits.rate
        return usage


def body_too_large(limits: Limits) -> RequestRejected:
    return RequestRejected(Status.TOO_LARGE, f"A request may carry at most {limits.body:,} bytes.")


def _unknown_token() -> RequestRejected:
    return RequestRejected(Status.UNKNOWN_TOKEN, "The token is missing, unknown or revoked.")


def _token(headers: Headers) -> str:
    """A browser has no way to send a bearer token, so it sends one as a password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return b64decode(value).decode().partition(":")[2]
        except (binascii.Error, ValueError):
            return ""
    return value if scheme.lower() == "bearer" else ""


def _require_role(caller: Caller, scope: Scope) -> None:
    if caller.client is None:
        if scope["method"] not in ("GET", "HEAD"):
            raise RequestRejected(Status.FORBIDDEN, "The watch token may only read.")
    elif str(caller.client) not in scope.get(CERTIFIED, [str(caller.client)]):
        raise RequestRejected(Status.FORBIDDEN, "This site's own client certificate is required.")


def _answer(rejection: RequestRejected) -> PlainTextResponse:
    headers = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
    if rejection.status == Status.UNKNOWN_TOKEN:
        headers["www-authenticate"] = 'Basic realm="fedcore"'
    if rejection.status == Status.TOO_MANY:
        headers["retry-after"] = "1"
    if rejection.status == Status.TOO_SLOW:
        headers["connection"] = "close"
    return PlainTextResponse(str(rejection), rejection.status, headers)
