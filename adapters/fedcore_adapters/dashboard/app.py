"""The dashboard as an ASGI app, which answers no one until it is told who may watch."""

from os import PathLike

from starlette.responses import PlainTextResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fedcore.errors import InvalidInput
from fedcore.stores import Store
from fedcore_adapters.dashboard.routes import Routes
from fedcore_adapters.dashboard.source import WatchedRun
from fedcore_adapters.http.coordinator.auth import CALLER, AuthMiddleware
from fedcore_adapters.http.coordinator.token_store import TokenStore
from fedcore_adapters.http.limits import Limits

_NO_GUARD = (
    "Nothing guards this dashboard. Make it with token=, make it a Coordinator's watcher, "
    "or pass host_guards=True if the app around it checks who is asking."
)


class Dashboard:
    """A page and a stream of events for one run. Mount it, or make it a coordinator's `watcher`.

    run: a run folder, which need not exist yet, or a run's store.
    token: the credential that every route needs, or its "sha256:" digest. A watcher needs none.
    insecure: accept the token over plain HTTP on an address that is not loopback.
    host_guards: the app around it checks who is asking, so it needs no token.
    """

    def __init__(
        self,
        run: str | PathLike[str] | Store,
        *,
        token: str | None = None,
        insecure: bool = False,
        host_guards: bool = False,
    ) -> None:
        if token is not None and host_guards:
            raise InvalidInput("Pass either token= or host_guards=True, not both.")
        self._app: ASGIApp = Router(Routes(WatchedRun(run)).table())
        if token is not None:
            self._app = AuthMiddleware(self._app, TokenStore({}, token), Limits(), insecure)
        self._guarded = token is not None or host_guards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = self._guarded or CALLER in scope or scope["type"] != "http"
        await (self._app if allowed else PlainTextResponse(_NO_GUARD, 403))(scope, receive, send)
