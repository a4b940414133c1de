"""Waking a task from another thread, without that thread waiting for the task's loop."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import current_token


class Wakeup:
    """An event that a task of asyncio or trio awaits, and that any thread may set once.

    Make it inside the event loop.
    """

    def __init__(self) -> None:
        self._event = anyio.Event()
        loop: Any = current_token().native_token
        self._call_soon: Callable[[Callable[[], None]], object] = (
            getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        )

    @classmethod
    def after(cls, future: Future[Any]) -> "Wakeup":
        """Make one that is set when `future` is done."""
        wakeup = cls()
        future.add_done_callback(lambda _: wakeup.set())
        return wakeup

    def set(self) -> None:
        """Wake the task, without waiting for its loop."""
        with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
            self._call_soon(self._event.set)

    async def wait(self, timeout: float | None = None) -> None:
        """Return once it is set, or after `timeout` seconds."""
        with anyio.move_on_after(timeout):
            await self._event.wait()
