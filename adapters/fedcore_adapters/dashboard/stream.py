"""A run's log as Server-Sent Events. An event's id is its `seq`, so any reader can resume."""

import time
from collections.abc import AsyncIterator, Collection

import anyio
import anyio.to_thread
from msgspec import json

from fedcore import events
from fedcore.stores import Store
from fedcore_adapters.dashboard.source import WatchedRun, is_over

_PAGE = 1000
_POLL_SECONDS = 0.1
_SILENCE_SECONDS = 2.0
"""Proxies cut idle links, and a revoked token is noticed only when something is sent."""


class EventStream:
    """One reader's cursor. It reads a page only when the last was sent, so none can pile up."""

    def __init__(self, source: WatchedRun, after: int, kinds: Collection[str]) -> None:
        self._source = source
        self._after = after
        self._kinds = kinds
        self._store: Store | None = None

    def is_spent(self) -> bool:
        store = self._source.store()
        return store is not None and is_over(store) and not store.events(after=self._after, limit=1)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield b"retry: 1000\n\n"
        spoke = time.monotonic()
        while (page := await anyio.to_thread.run_sync(self._next_page)) is not None:
            if page or time.monotonic() - spoke > _SILENCE_SECONDS:
                yield page or b": keep-alive\n\n"
                spoke = time.monotonic()
            if not page:
                await anyio.sleep(_POLL_SECONDS)

    def _next_page(self) -> bytes | None:
        """Empty if there is no news, and None if there will be none."""
        store = self._source.store()
        if self._store is not None and store is not self._store:
            return None
        self._store = store
        if store is None or not (page := store.events(after=self._after, limit=_PAGE)):
            return None if self.is_spent() else b""
        self._after = page[-1].seq
        wanted = [each for each in page if not self._kinds or events.kind_of(each) in self._kinds]
        # An id without data moves a reader's place past the events that it did not ask for.
        skipped = b"" if wanted and wanted[-1] is page[-1] else b"id: %d\n\n" % self._after
        return b"".join(map(_message, wanted)) + skipped


def _message(event: events.Event) -> bytes:
    return b"id: %d\ndata: %s\n\n" % (event.seq, json.encode(events.as_dict(event)))
