"""`join`: check what a site brings, and connect it."""

import ssl
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

import httpx
from anyio import to_thread
from torch import nn

from fedcore.clients import ClientData
from fedcore.errors import InvalidInput
from fedcore.executors import Processes
from fedcore.ports.executor import Executor
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.settings import number, whole_number
from fedcore.weights.modules import named_tensors, without_parallelism
from fedcore_adapters.http.addresses import is_loopback
from fedcore_adapters.http.site.client import Participation, SiteClient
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
    task: Task,
    model: nn.Module,
    data: ClientData,
    policy: SitePolicy | None = None,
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

    token, bundle: the site's token, or its file from `fedcore credentials`, which holds the
        token, the authority to trust and a client certificate.
    ca: the authority of the coordinator's certificate, if it is not a public one.
    threads: the default is the federation's, which gives the bytes of its simulation.
    state_dir: keeps the client's state, so that the site can restart with it.
    stages: classes of your own that the run's strategy uses.
    approve: sees the stages that would run here, with their settings, and may decline.
    executor: runs the trainer; the default is one worker process.
    patience: seconds without an answer after which to give up; None is never.
    proxy: the default follows HTTPS_PROXY and NO_PROXY.
    insecure: allow plain HTTP to an address that is not loopback.
    """
    address = _address(url, insecure)
    if (token is None) == (bundle is None):
        raise InvalidInput("Pass either token= or bundle=.")
    if not isinstance(data, ClientData):
        raise InvalidInput(f"data= is a {type(data).__name__}. Wrap it: ClientData(train=...).")
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model= is a {type(model).__name__}. Pass an instance of nn.Module.")
    if not all(hasattr(task, part) for part in ("check", "train", "test")):
        raise InvalidInput("task= is not a task. Use FLTask.from_trainer_and_tester(train, test).")
    patience = None if patience is None else number("patience", patience, above=0)
    model = without_parallelism(model)
    site = SiteConfig(
        task=task,
        model=model,
        data=data,
        threads=None if threads is None else whole_number("threads", threads, at_least=1),
        device=str(device or next((t.device for _, t in named_tensors(model)), "cpu")),
        device_given=device is not None,
        executor=executor or Processes(1),
        stages=tuple(stages),
        approve=approve,
        policy=policy or SitePolicy(share_errors=True),
        state_dir=None if state_dir is None else Path(state_dir),
    )
    if ca is None and bundle is None and address.scheme == "http" and is_loopback(address.host):
        ca = new_context(ssl.PROTOCOL_TLS_CLIENT)  # Unused, and far cheaper than the public list.
    token, tls = await to_thread.run_sync(_credentials, token, bundle, ca)
    runner = await to_thread.run_sync(SiteRunner, site)
    # A proxy from the environment would carry a loopback request, and its token, off the machine.
    from_environment = not is_loopback(address.host)
    async with httpx.AsyncClient(
        base_url=address, verify=tls, proxy=proxy, trust_env=from_environment, limits=_POOL
    ) as http:
        folder = None if spool_dir is None else Path(spool_dir)
        return await SiteClient(HttpTransport(http, token, patience), runner, folder).take_part()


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
