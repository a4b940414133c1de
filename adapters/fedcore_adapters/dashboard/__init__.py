"""A web page that shows a run or compares several, and a run's events as Server-Sent Events."""

from importlib.util import find_spec

from fedcore.errors import MissingExtra

if not all(map(find_spec, ("starlette", "uvicorn", "httpx", "cryptography"))):
    raise MissingExtra.of("The dashboard", "http")

from fedcore_adapters.dashboard.app import Dashboard

__all__ = ["Dashboard"]
