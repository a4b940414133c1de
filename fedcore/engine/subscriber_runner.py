"""Calling a subscriber with its events, without letting it hold up the run or the event loop."""

import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.from_thread
import anyio.to_thread

from fedcore.engine.bus import Stream
from fedcore.events import Event, SubscriberFailed


class SubscriberRunner:
    """An async subscriber runs in the host's loop. A sync one runs on a thread, so it may block."""

    def __init__(
        self,
        callback: Callable[[Any], Any],
        stream: Stream[Event],
        report: Callable[[SubscriberFailed], None],
    ) -> None:
        self.done = False
        self._callback = callback
        self._stream = stream
        self._report = report
        self.name = getattr(callback, "__qualname__", type(callback).__name__)
        self.calls = 0
        """How many have ended."""
        self._busy = False
        self._cancelled = threading.Event()

    def has_reached(self, seq: int) -> bool:
        return self.done or (not self._busy and self._stream.cursor >= seq)

    async def run(self) -> None:
        callback = self._callback
        is_async = any(map(inspect.iscoroutinefunction, (callback, type(callback).__call__)))
        own_thread = anyio.CapacityLimiter(1)  # Not one of the few that the host's own calls share.
        try:
            while page := await self._stream.next_page():
                self._busy = True
                if is_async:
                    for event in page:
                        await callback(event)
                        self.calls += 1
                else:
                    await anyio.to_thread.run_sync(
                        self._call, page, abandon_on_cancel=True, limiter=own_thread
                    )
                self._busy = False
        except (Exception, SystemExit):
            self._report(SubscriberFailed(self.name, traceback.format_exc()))
        finally:
            self.done = True
            self._cancelled.set()

    def _call(self, page: list[Event]) -> None:
        for event in page:
            if self._cancelled.is_set():
                return
            try:
                returned = self._callback(event)
            except (StopIteration, SystemExit) as error:  # Neither can pass through a future.
                raise RuntimeError(f"The subscriber raised {error!r}.") from error
            if inspect.isawaitable(returned):
                anyio.from_thread.run(_awaited, returned)
            self.calls += 1


async def _awaited(awaitable: Awaitable[Any]) -> None:
    await awaitable
