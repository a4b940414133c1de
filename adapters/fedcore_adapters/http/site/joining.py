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
    """Take part as a site in the run at `url`, until that ends. Cancel the call to leave.

    The site only connects outwards, and runs no code that it is sent. It tests on its `val` and
    `test` data in the rounds in which it trained, or in all rounds if it is in the federation's
    `test_clients`.

    When a connection breaks, the site tries again with pauses that grow up to the coordinator's
    `heartbeat`, and transfers go on where they stopped. A poll is always open, and the site
    shortens it if a proxy cuts idle connections. A site that is killed, and is back within the
    coordinator's `patience`, repeats its turn. If it has lost its client state, it fails one turn
    and then starts afresh. A second process with the same token takes over, and the first one
    raises. While a run is stopped and the coordinator still answers, the site waits for it to be
    resumed, without limit.

    Args:
        url: The coordinator's address, with the prefix that its app is mounted under.
        task: The site's own task, in any form that a `Federation` takes.
        model: The site's own model. One that differs from the coordinator's is named on joining.
        data: The site's data. A table's path or a DataFrame, without `task` and `model`, answers
            studies.
        setup: A function that builds the site's side of each run. It is called on a thread with a
            `RunOffer`, and returns a dict with any of `task`, `model`, `data`, `columns`, `stages`,
            `device` and `policy`, which override these arguments. It may add `own_config`, the
            values that the task would use anyway, so that a coordinator that sets the same has
            changed nothing. To decline the run, it or a trainer raises `PolicyRefused(rule, text)`,
            whose text the coordinator gets. The text of any other error in `setup` stays at the
            site.
        policy: What the site allows. Without one, everything may leave, also the text of errors.
        columns: The columns that the task reads, for the policy's `withhold`. The default is those
            of a DataFrame. Tensors have no names, so name the columns that they were made from.
        standing: Go on to the next run when one ends, fails, is declined or is for other sites,
            until cancelled. A function in place of `True` gets each run's `Participation`, and the
            site stays while it returns true.
        dry_run: Wait for a run, check it, and return its `summary` without joining it.
        token: The site's token.
        bundle: In place of `token`, the site's file from `Credentials`. It holds the token, a
            client certificate and the authority to trust.
        ca: The authority of the coordinator's certificate. The default is the bundle's alone, or
            without a bundle the public ones. The host name is checked, and no redirect is followed.
        threads: Torch's threads. The default is the federation's, and other values change the last
            bits.
        device: Where to train. The default is where the model is.
        state_dir: Keeps the audit log, the privacy ledger and the client's state across restarts.
            Use one for each site, for all its runs. Without it there is no audit log.
        stages: Your own stage classes, if the run's strategy has any with a client half. The site
            builds no others but fedcore's.
        approve: Gets the stages that would run here, with their settings. A false answer declines
            the run.
        executor: Runs the trainer and the tester. The default is one worker process, or on Windows
            this process.
        patience: Seconds without an answer after which to raise, or `None` for never. With
            `standing=True` the site gives up only the current run, and waits on.
        proxy: A forward proxy. The default follows `HTTPS_PROXY` and `NO_PROXY`.
        insecure: Allow plain HTTP to an address that is not loopback.
        spool_dir: Where large transfers wait; by default the temporary folder.

    Raises:
        PolicyRefused: The run does not fit the policy. Its `rule` is the policy's key.
        RunFailed: The run failed, or the coordinator gave no answer for `patience`.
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
            "Use https://, or pass insecure=True (--insecure)."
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
