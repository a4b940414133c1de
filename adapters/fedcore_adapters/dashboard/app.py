"""The dashboard as an ASGI app, which answers no one until it is told who may watch."""

from collections.abc import Iterable

from starlette.responses import PlainTextResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fedcore.errors import InvalidInput
from fedcore_adapters.dashboard.routes import Routes
from fedcore_adapters.dashboard.source import RunLocation, WatchList
from fedcore_adapters.http.coordinator.auth import CALLER, AuthMiddleware
from fedcore_adapters.http.coordinator.token_store import TokenStore
from fedcore_adapters.http.limits import Limits

_NO_GUARD = (
    "Nothing guards this dashboard. Make it with token=, make it a Coordinator's watcher, "
    "or pass host_guards=True if the app around it checks who is asking."
)


class Dashboard:
    """An ASGI app with a web page that shows one run, or compares several.

    Mount it under any prefix in Starlette or FastAPI, or make it a coordinator's `watcher`. It only
    reads, so it can start and stop without touching a run. Whoever may watch sees the whole log,
    with clients' names, metrics and tracebacks, but no weights. With no token, no coordinator and
    no `host_guards`, it answers 403.

    ```python
    import secrets

    from fedcore_adapters.dashboard import Dashboard

    app = Dashboard(["runs/a", "runs/b"], token=secrets.token_urlsafe())
    ```

    **The page** loads nothing from outside, and its Content-Security-Policy forbids that. It polls
    the route `summary`, whose shape may change and whose size does not grow with the run. A long
    curve keeps the lowest and the highest value of each stretch, so no spike is lost, and zooming
    brings back every round. When a run resumes, the attempt that it abandons leaves the page, but
    the privacy that it spent stays. Bytes are those of accepted updates, as sent.

    **The route `events`** is a run's log as Server-Sent Events. Each has its `seq` as its id, and
    as its data the JSON object that `fedcore events` prints, with `null` for NaN and infinity.

    | To | Send |
    | --- | --- |
    | Resume after an event | `Last-Event-ID: 23`, as `EventSource` does, or `?after=23` |
    | Choose kinds | `?kind=RoundCompleted&kind=ClientFailed` |
    | Choose one of several runs | `?run=NAME`, as in the address of that run's page |

    A slow reader loses nothing and never slows the run, and ids stay valid across restarts. Events
    of an abandoned attempt are left out. A reader that had them already gets `AttemptAbandoned`,
    and should drop what it holds of later rounds, except `PrivacySpent`.

    An idle stream carries a comment every 2 seconds, and ends there if its token was revoked. The
    stream ends when the run has ended and all is sent, and a later request gets 204, which stops an
    `EventSource`. That of a killed run stays open for its next start. uvicorn waits for open
    streams when it shuts down, so give your server a `timeout_graceful_shutdown`. `fedcore serve`
    cuts them when its run ends, perhaps before the last events; `fedcore dashboard` on the same
    folder goes on from the same id.

    Args:
        run: A run folder, which need not exist yet; a run's `store`; a folder of runs, such as
            that of `fedcore bench`; or a list of any of these.
        token: What every route needs, or its `sha256:` digest. A browser asks for it as the
            password, with any name, and a program sends `Authorization: Bearer TOKEN`.
        insecure: Accept the token over plain HTTP beyond loopback, as behind a proxy that ends TLS
            on another machine.
        host_guards: The app around this one checks who is asking, so no token is needed.
    """

    def __init__(
        self,
        run: RunLocation | Iterable[RunLocation],
        *,
        token: str | None = None,
        insecure: bool = False,
        host_guards: bool = False,
    ) -> None:
        if token is not None and host_guards:
            raise InvalidInput("Pass either token= or host_guards=True, not both.")
        self._app: ASGIApp = Router(Routes(WatchList(run)).table())
        if token is not None:
            self._app = AuthMiddleware(self._app, TokenStore({}, token), Limits(), insecure)
        self._guarded = token is not None or host_guards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = self._guarded or CALLER in scope or scope["type"] != "http"
        await (self._app if allowed else PlainTextResponse(_NO_GUARD, 403))(scope, receive, send)
