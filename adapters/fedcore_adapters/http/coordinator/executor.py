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
    """The executor whose clients are real sites, which call it over HTTP with `join`.

    Pass it as the `executor` of a federation or a study, with the sites' names as `clients`, and
    give `app` to `serve` or mount it in your own ASGI app. It serves one run at a time. Any thread
    may change its tokens.

    **When a site fails.** A site that stays silent for `patience`, leaves, is revoked, declines or
    retires is logged as `ClientFailed`, and later rounds do not wait for it. Its late update never
    counts, and its client state rolls back. Unless it was revoked, it may join again, and one that
    retired still gets the final weights. A round whose sites are all away keeps the old model. If
    too few sites are left for the `quorum` because some retired, the run ends with that as its
    `reason`. If they only declined, it fails with their rules, and can be resumed. While a site
    is retired or has declined, another is drawn in its place, unless the run has differential
    privacy, whose account assumes the whole population. `RoundStarted.retired` names it.

    **Waiting.** The first round waits for the other sites for `patience` after the first one
    arrives, and a later one may join in any round. When all sites are gone, none is blamed: the
    round stands still for `wait`, and then the run fails and can be resumed. If the coordinator is
    killed, start it again with the same `run_dir`, since the sites keep trying.

    **Deadlines.** `round_deadline` bounds each phase of a round separately: every exchange of a
    stage's messages, the training, and the sites' tests. Its clock stands still while the run waits
    for sites to arrive. A site applies `client_timeout` to its own trainer. The coordinator also
    gives up on a site that is silent for that long plus two heartbeats, or that keeps calling but
    sends nothing for that long plus `patience`. Only `round_deadline` ends an upload that trickles.

    **Memory.** Transfers wait in unnamed files in `spool_dir`, so they take at most 64 MiB of
    memory for uploads and 8 MiB for each set of weights. From 64 MiB on, the weights, the previous
    weights and the round's sum are mapped from such files too, except on Windows, and a result's
    `model` and `weights` are copy-on-write mappings of the last one. So with FedAvg and a float32
    model, the coordinator holds the model that it was given and one decoded update, however many
    sites and rounds there are. A server optimizer, a robust rule, compression, privacy and a
    central test each add copies of their own.

    Args:
        tokens: Each site's token, or its `sha256:` digest; or the path of a `tokens.json` from
            `Credentials`. Only digests are kept. A change to the file takes effect within a second.
            An unreadable file leaves the tokens as they were, and a faulty entry shuts out only its
            site; both log a warning.
        description: Plain values that each site's `setup` gets before it joins. Assign to the
            attribute of this name before each run.
        watch_token: A token that can only read, and only under `watch/`. It is sent as a bearer
            token, or as a browser's password.
        watcher: The ASGI app under `watch/`, such as a
            [`Dashboard`][fedcore_adapters.dashboard.Dashboard].
        patience: Seconds of silence after which a round goes on without a site.
        wait: Seconds to wait once all sites are gone, before the run fails. `None` waits for ever.
        heartbeat: The most seconds that a site's connection is idle. The default is 5, or a quarter
            of `patience` if that is less.
        limits: How much a caller may send.
        insecure: Allow plain HTTP on an address that is not loopback.
        executor: Runs the central test. The default is one worker process, or on Windows this
            process.
        spool_dir: Where large transfers wait; by default the temporary folder. It needs room for
            about five times the model and a round's uploads, on a disk: a `/tmp` that is in memory
            saves nothing. If the weights do not fit, they stay in memory and a warning is logged.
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
        """The ASGI app that sites call. It mounts under any prefix in FastAPI or Starlette, and may
        be up before, during and after a run. It must be in the process that runs the federation, so
        use one server worker."""

    @property
    def sites(self) -> list[ClientId]:
        """The names of the sites that have or had a token, to pass as a federation's `clients`."""
        return self._tokens.sites()

    def connected(self) -> list[ClientId]:
        """The sites that take part in the open run at this moment."""
        session = self._registry.session
        return [] if session is None else session.queues.present()

    def grant(self, client: ClientId, token: str) -> None:
        """Give a site a token in place of any that it has."""
        self._tokens.grant(client, token)

    def revoke(self, client: ClientId) -> None:
        """Shut a site out at once. What it has not delivered does not count."""
        if client not in self.sites:
            raise InvalidInput(f"There is no site {client!r} to revoke.")
        self._tokens.revoke(client)

    def set_watch_token(self, token: str | None) -> None:
        """Replace the watch token, or with `None` revoke it. Streams under the old one end."""
        if token is None:
            self._tokens.revoke(None)
        else:
            self._tokens.grant(None, token)

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[SiteSession]:
        """Open a run to the sites. The engine calls this, as it does for every executor."""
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
