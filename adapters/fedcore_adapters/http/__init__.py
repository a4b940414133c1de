"""Real sites over HTTP: a coordinator that mounts in any ASGI app, and sites that join it.

A federation or a study runs at real sites when its executor is a `Coordinator`, and each site calls
`join`. Both ends log to the standard logger `fedcore_adapters.http`. This needs the `http` extra.
"""

import logging
from importlib.util import find_spec

from fedcore.errors import MissingExtra

if not all(map(find_spec, ("starlette", "uvicorn", "httpx", "cryptography"))):
    raise MissingExtra.of("Training at real sites", "http")

from fedcore_adapters.http.coordinator.executor import Coordinator
from fedcore_adapters.http.credentials import Credentials
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.server import serve
from fedcore_adapters.http.site.client import Participation
from fedcore_adapters.http.site.joining import join
from fedcore_adapters.http.site.offer import RunOffer
from fedcore_adapters.http.site.policy import SitePolicy

__all__ = [
    "Coordinator",
    "Credentials",
    "Limits",
    "Participation",
    "RunOffer",
    "SitePolicy",
    "join",
    "serve",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
