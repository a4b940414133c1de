"""The executor whose workers are real sites."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import MsgspecError, msgpack, structs
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.ports.executor import ClusterInfo, Executor, WorkerConfig
from fedcore.settings import number
from fedcore_adapters.http.coordinator.auth import CALLER, AuthMiddleware
from fedcore_adapters.http.coordinator.liveness import Timing
from fedcore_adapters.http.coordinator.registry import SessionRegistry
from fedcore_adapters.http.coordinator.routes import SiteRoutes
from fedcore_adapters.http.coordinator.session import CoordinatorConfig, SiteSession
from fedcore_adapters.http.coordinator.token_store import TokenStore
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.local import one_worker
from fedcore_adapters.http.protocol import RequestRejected, RunEnded, Status

_FAILURE_NOTICE_SECONDS = 0.8


class Coordinator:
    """Pass it as a federation's `executor`, and mount `app` in any ASGI server.

    tokens: each site's token or "sha256:" digest, or the token file of `fedcore credentials`,
        which is read again whenever it changes.
    description: plain values that a site's `setup` gets before it joins. Set it for each run.
    watch_token: opens `watcher`, under `watch/`, for reading, and nothing else.
    patience: seconds of silence after which a round goes on without a site.
    wait: seconds to stand still once all sites are gone before the run fails; None is for ever.
    heartbeat: the most seconds that a site's connection is idle.
    insecure: allow plain HTTP on an address that is not loopback.
    executor: runs the central test; the default is one worker process, or on Windows this one.
    spool_dir: where large transfers wait; the default is the system's temporary folder.
    """

    def __init__(
        self,
        tokens: Mapping[Any, str] | str | PathLike[str],
        *,
        description: Mapping[str, Any] | None = None,
        watch_token: str | None = None,
        watcher: ASGIApp | None = None,
        patience: float = 60.0,
        wait: float | None = 600.0,
        heartbeat: float | None = None,
        limits: Limits | None = None,
        insecure: bool = False,
        executor: Executor | None = None,
        spool_dir: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(tokens, Mapping | str | PathLike):
            raise InvalidInput("tokens= must map each site's name to its token, or name a file.")
        if spool_dir is not None and not Path(spool_dir).is_dir():
            raise InvalidInput(f"spool_dir={str(spool_dir)!r} is not a folder. Make it first.")
        patience = number("patience", patience, above=0)
        heartbeat = min(5.0, patience / 4) if heartbeat is None else heartbeat
        self.description = description or {}
        self.watcher = watcher
        self.limits = limits or Limits()
        self.insecure = insecure
        self._executor = executor
        self._registry = SessionRegistry()
        self._tokens = TokenStore(
            tokens if isinstance(tokens, Mapping) else Path(tokens), watch_token
        )
        self._config = CoordinatorConfig(
            token_store=self._tokens,
            timing=Timing(
                heartbeat=number("heartbeat", heartbeat, above=0, at_most=patience / 2),
                patience=patience,
                wait=None if wait is None else number("wait", wait, at_least=0),
            ),
            limits=self.limits,
            spool_dir=None if spool_dir is None else Path(spool_dir),
        )
        self.app = Starlette(
            routes=[
                *SiteRoutes(self._config, self._registry).table(),
                Mount("/watch", self._watch),
            ],
            middleware=[Middleware(AuthMiddleware, self._tokens, self.limits, insecure)],
        )

    @property
    def sites(self) -> list[ClientId]:
        """The names that have, or had, a token: the federation's `clients=`."""
        return self._tokens.sites()

    def connected(self) -> list[ClientId]:
        """The sites that take part in the open run just now."""
        session = self._registry.session
        return [] if session is None else session.queues.present()

    def grant(self, client: ClientId, token: str) -> None:
        """Give a site a token, in place of any that it has."""
        self._tokens.grant(client, token)

    def revoke(self, client: ClientId) -> None:
        """Shut a site out from now on. What it has not yet delivered does not count."""
        if client not in self.sites:
            raise InvalidInput(f"There is no site {client!r} to revoke.")
        self._tokens.revoke(client)

    def set_watch_token(self, token: str | None) -> None:
        """Replace the watch token, or with None revoke it. Streams under the old one end."""
        if token is None:
            self._tokens.revoke(None)
        else:
            self._tokens.grant(None, token)

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[SiteSession]:
        known = set(self.sites)
        if missing := [client for client in venue.roster if client not in known]:
            raise InvalidInput(
                f"The client {missing[0]!r} has no token. Add it to the Coordinator's tokens=."
            )
        try:
            description = msgpack.decode(msgpack.encode(self.description), type=dict[str, Any])
        except (TypeError, OverflowError, MsgspecError) as error:
            raise InvalidInput(f"description must be a dict of plain values: {error}") from None
        with ExitStack() as stack:
            central = None
            if setup.test_data is not None:
                alone = structs.replace(setup, clients={}), structs.replace(venue, cohort=1)
                central = stack.enter_context((self._executor or one_worker()).open(*alone))
            session = SiteSession(self._config, setup, venue, central, description)
            stack.callback(session.close)
            stack.callback(self._registry.close, session)
            self._registry.open(session)
            try:
                yield session
            except Exception:
                # The error's text stays here: it may quote one site's traceback.
                session.announce_end(RunEnded("failed"), _FAILURE_NOTICE_SECONDS)
                raise

    async def _watch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope[CALLER].client is not None:
            raise RequestRejected(Status.FORBIDDEN, "Watching needs the watch token.")
        if self.watcher is None:
            raise RequestRejected(Status.NO_SUCH_ROUTE, "This coordinator has no watcher.")
        await self.watcher(scope, receive, send)
