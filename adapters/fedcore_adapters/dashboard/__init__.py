"""Watching a run: one self-contained page, and its events as Server-Sent Events."""

from importlib.util import find_spec

from fedcore.errors import MissingExtra

if not all(map(find_spec, ("starlette", "uvicorn", "httpx", "cryptography"))):
    raise MissingExtra.of("The dashboard", "http")

from fedcore_adapters.dashboard.app import Dashboard

__all__ = ["Dashboard"]
