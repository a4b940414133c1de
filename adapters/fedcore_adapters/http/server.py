"""A coordinator's app on a port of its own, for a host that has no ASGI server."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedcore.errors import InvalidInput
from fedcore_adapters.http.addresses import is_loopback
from fedcore_adapters.http.coordinator.auth import CERTIFIED
from fedcore_adapters.http.coordinator.executor import Coordinator
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.tls import SITE_URI, new_context, present, read_text, trusting

_FULL = b"HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


@contextmanager
def serve(
    coordinator: Coordinator,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    certificate: str | PathLike[str] | None = None,
    key: str | PathLike[str] | None = None,
    client_ca: str | PathLike[str] | None = None,
) -> Iterator[str]:
    """Serve a coordinator's app on a thread for the length of a `with` block, which gets its URL.

    Use it when the host has no ASGI server of its own. It accepts TLS 1.2 or later, caps the number
    of connections, and drops those that send no whole request. Leaving the block frees the port.

    Args:
        coordinator: The coordinator to serve.
        host: The address to listen on. Any but loopback needs a `certificate`, or a coordinator
            with `insecure=True`.
        port: 0 takes any free port.
        certificate: A PEM file, which turns TLS on.
        key: The certificate's key, if that is in another file.
        client_ca: An authority's PEM file, which turns mutual TLS on. A site's token then works
            only together with that site's own certificate. A watcher needs no certificate.
    """
    if certificate is None and (key or client_ca):
        raise InvalidInput("key= and client_ca= need a certificate=.")
    if certificate is None and not is_loopback(host) and not coordinator.insecure:
        raise InvalidInput(
            f"Plain HTTP on {host} would show tokens and updates to the network. Pass a "
            "certificate=, or make the Coordinator with insecure=True (--insecure)."
        )
    tls = None if certificate is None else _server_context(Path(certificate), key, client_ca)
    config = uvicorn.Config(
        coordinator.app if client_ca is None else _certifying(coordinator.app),
        http=_guarded(coordinator.limits, mutual=client_ca is not None),
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=max(round(coordinator.limits.stall), 1),
    )
    config.load()
    config.ssl = tls
    with _listener(host, port) as listener:
        name = f"[{host}]" if ":" in host else host
        url = f"{'https' if tls else 'http'}://{name}:{listener.getsockname()[1]}"
        server = _AbortingServer(config)
        thread = threading.Thread(
            target=lambda: asyncio.run(server.serve([listener])), name="fedcore-http", daemon=True
        )
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


class _AbortingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cut the connections rather than wait for them: every request may be repeated."""
        for listener in self.servers:
            listener.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if tasks := set(self.server_state.tasks):
            await asyncio.wait(tasks, timeout=0.5)
        await asyncio.sleep(0)


def _certifying(app: ASGIApp) -> ASGIApp:
    """If the server stops passing on what `Guarded` found, a caller has no name, and is refused."""

    async def certified(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, CERTIFIED: scope.get("state", {}).get(CERTIFIED, [])}, receive, send)

    return certified


def _guarded(limits: Limits, mutual: bool) -> type[asyncio.Protocol]:
    class Guarded(H11Protocol):
        """Adds what an ASGI app cannot see: sockets that send no request, and certificates."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._idle_check = self.loop.call_later(limits.stall, self._drop_if_idle, None)
            if len(self.connections) > limits.sockets:
                transport.write(_FULL)
                transport.close()
            elif mutual:
                self.app_state = {CERTIFIED: _sites_on(transport.get_extra_info("peercert"))}

        def connection_lost(self, exc: Exception | None) -> None:
            self._idle_check.cancel()
            super().connection_lost(exc)

        def _drop_if_idle(self, last_finished: object) -> None:
            finished = self.cycle if self.cycle is None or self.cycle.response_complete else False
            if finished is not False and finished is last_finished:
                self.transport.abort()
            else:
                self._idle_check = self.loop.call_later(limits.stall, self._drop_if_idle, finished)

    return Guarded


def _sites_on(certificate: dict[str, Any] | None) -> list[str]:
    """The site that a verified certificate names: by its URI, or else by its common name."""
    found = certificate or {}
    uris = [value for _, value in found.get("subjectAltName", ()) if value.startswith(SITE_URI)]
    common = [value for part in found.get("subject", ()) for k, value in part if k == "commonName"]
    return [uri.removeprefix(SITE_URI) for uri in uris] or common


def _server_context(
    certificate: Path, key: str | PathLike[str] | None, client_ca: str | PathLike[str] | None
) -> ssl.SSLContext:
    if client_ca is None:
        context = new_context(ssl.PROTOCOL_TLS_SERVER)
    else:
        context = trusting(ssl.PROTOCOL_TLS_SERVER, read_text(Path(client_ca)), client_ca)
        # `AuthMiddleware` requires one of sites. A watcher's browser has none.
        context.verify_mode = ssl.CERT_OPTIONAL
    present(context, certificate, None if key is None else Path(key))
    return context


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        local = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InvalidInput(f"Cannot listen on {host}:{port}: {error}. Choose another.") from None
    # asyncio turns Nagle's algorithm off only on sockets whose protocol is spelled out.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, local.detach())
