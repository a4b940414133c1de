"""Waking a task from another thread, without that thread waiting for the task's loop."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import current_token


class Wakeup:
    """Made and awaited in an event loop of either kind, and set once from any thread."""

    def __init__(self) -> None:
        self._event = anyio.Event()
        loop: Any = current_token().native_token
        self._call_soon: Callable[[Callable[[], None]], object] = (
            getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        )

    @classmethod
    def after(cls, future: Future[Any]) -> "Wakeup":
        wakeup = cls()
        future.add_done_callback(lambda _: wakeup.set())
        return wakeup

    def set(self) -> None:
        with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
            self._call_soon(self._event.set)

    async def wait(self, timeout: float | None = None) -> None:
        with anyio.move_on_after(timeout):
            await self._event.wait()
