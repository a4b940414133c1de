"""`join`: check what a site brings, and connect it."""

import ssl
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import httpx
from anyio import to_thread

from fedcore.errors import InvalidInput
from fedcore.ports.executor import Executor
from fedcore.ports.stage import Stage
from fedcore.settings import number, whole_number
from fedcore_adapters.http.addresses import is_loopback
from fedcore_adapters.http.local import one_worker
from fedcore_adapters.http.site.audit import AuditLog
from fedcore_adapters.http.site.client import Participation, SiteClient
from fedcore_adapters.http.site.offer import (
    RunOffer,
    checked_policy,
    refuse_budget,
    setup_for_offers,
)
from fedcore_adapters.http.site.policy import SitePolicy
from fedcore_adapters.http.site.runner import SiteConfig, SiteRunner
from fedcore_adapters.http.site.transport import HttpTransport
from fedcore_adapters.http.tls import Bundle, new_context, present, read_text, trusting
from fedcore_adapters.http.tokens import check_token

Place = str | PathLike[str]

_POOL = httpx.Limits(keepalive_expiry=25)
"""Long enough to save a handshake in most rounds, and shorter than `serve` keeps a connection."""


async def join(
    url: str,
    *,
    task: Any = None,
    model: Any = None,
    data: Any = None,
    setup: Callable[[RunOffer], Mapping[str, Any]] | None = None,
    policy: SitePolicy | None = None,
    columns: Sequence[str] | None = None,
    standing: bool | Callable[[Participation], object] = False,
    dry_run: bool = False,
    token: str | None = None,
    bundle: Place | None = None,
    ca: Place | ssl.SSLContext | None = None,
    threads: int | None = None,
    device: object = None,
    state_dir: Place | None = None,
    stages: Sequence[type[Stage]] = (),
    approve: Callable[[Sequence[Stage]], bool] | None = None,
    executor: Executor | None = None,
    patience: float | None = 600.0,
    proxy: str | None = None,
    insecure: bool = False,
    spool_dir: Place | None = None,
) -> Participation:
    """Take part in the run at `url` until it ends. Cancel it to leave.

    task, model, data: as a `Federation` takes them. A table alone as `data` answers studies.
    setup: called on a thread for each run, with its offer. It returns a dict that holds any of
        task, model, data, columns, stages, device, policy and own_config, or raises to decline.
    policy: what this site allows. A run that does not fit raises `PolicyRefused`.
    columns: those that the task reads, for the policy's `withhold`; by default the data's own.
    standing: serve run after run. A function is called after each, and the site stays while it
        returns true. A run that fails or is declined is then a result rather than an error.
    dry_run: check the run and return its `summary`, without joining it.
    token, bundle: the site's token, or its file from `fedcore credentials`, which holds the
        token, the authority to trust and a client certificate.
    ca: the authority of the coordinator's certificate, if it is not a public one.
    threads: the default is the federation's, which gives the bytes of its simulation.
    state_dir: keeps the audit log, the privacy ledger and the client's state across restarts.
    stages: classes of your own that the run's strategy uses.
    approve: sees the stages that would run here, with their settings, and may decline.
    executor: runs the trainer; the default is one worker process, or on Windows this one.
    patience: seconds without an answer after which to give up; None is never. With
        `standing=True` the site gives up that run alone.
    proxy: the default follows HTTPS_PROXY and NO_PROXY.
    insecure: allow plain HTTP to an address that is not loopback.
    """
    address = _address(url, insecure)
    if (token is None) == (bundle is None):
        raise InvalidInput("Pass either token= or bundle=.")
    policy = SitePolicy(share_errors=True) if policy is None else checked_policy(policy)
    if state_dir is None and not dry_run:
        refuse_budget(policy)
    patience = None if patience is None else number("patience", patience, above=0)
    given = {"task": task, "model": model, "data": data, "policy": policy, "columns": columns}
    site = SiteConfig(
        setup=setup_for_offers(setup, {**given, "stages": tuple(stages), "device": device}),
        threads=None if threads is None else whole_number("threads", threads, at_least=1),
        executor=executor or one_worker(),
        approve=approve,
        state_dir=None if state_dir is None else Path(state_dir),
        spool_dir=None if spool_dir is None else Path(spool_dir),
    )
    if ca is None and bundle is None and address.scheme == "http" and is_loopback(address.host):
        ca = new_context(ssl.PROTOCOL_TLS_CLIENT)  # Unused, and far cheaper than the public list.
    token, tls = await to_thread.run_sync(_credentials, token, bundle, ca)
    audit = await to_thread.run_sync(AuditLog, site.state_dir)
    runner = await to_thread.run_sync(SiteRunner, site, audit)
    # A proxy from the environment would carry a loopback request, and its token, off the machine.
    from_environment = not is_loopback(address.host)
    async with httpx.AsyncClient(
        base_url=address, verify=tls, proxy=proxy, trust_env=from_environment, limits=_POOL
    ) as http:
        client = SiteClient(HttpTransport(http, token, patience, audit), runner, site)
        return await client.take_part(standing=standing, dry_run=dry_run)


def _address(url: str, insecure: bool) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise InvalidInput("The coordinator's address must look like https://HOST:PORT/PREFIX.")
    if address.userinfo or address.query:
        raise InvalidInput("The address must hold no password or query, since logs would keep it.")
    if address.scheme == "http" and not is_loopback(address.host) and not insecure:
        raise InvalidInput(
            f"Plain HTTP to {address.host} would show the token and the updates to the network. "
            "Use https://, or pass insecure=True."
        )
    return address


def _credentials(
    token: str | None, bundle: Place | None, ca: Place | ssl.SSLContext | None
) -> tuple[str, ssl.SSLContext]:
    if isinstance(ca, str | PathLike):
        ca = trusting(ssl.PROTOCOL_TLS_CLIENT, read_text(Path(ca)), ca)
    if bundle is None:
        return check_token(token, "The token"), ca or httpx.create_ssl_context()
    found = Bundle.read(Path(bundle))
    tls = ca or trusting(ssl.PROTOCOL_TLS_CLIENT, found.authority, bundle)
    present(tls, Path(bundle))
    return check_token(found.token, f"The token in {bundle}"), tls
