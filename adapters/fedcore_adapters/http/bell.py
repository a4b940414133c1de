"""Waking a task from another thread, without that thread waiting for the task's loop."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import current_token

T = TypeVar("T")


class Bell:
    """Made and awaited in an event loop of either kind, and rung from anywhere."""

    def __init__(self) -> None:
        self._rung = anyio.Event()
        loop: Any = current_token().native_token
        self._call_soon: Callable[[Callable[[], None]], object] = (
            getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        )

    @classmethod
    def after(cls, future: Future[Any]) -> "Bell":
        bell = cls()
        future.add_done_callback(lambda _: bell.ring())
        return bell

    def ring(self) -> None:
        with suppress(RuntimeError):  # The loop has closed, so no one is listening.
            self._call_soon(self._rung.set)

    async def wait(self, timeout: float | None = None) -> None:
        with anyio.move_on_after(timeout):
            await self._rung.wait()


async def outcome_of(future: Future[T], timeout: float | None = None) -> T:
    """The future's result, or `TimeoutError`. Giving up on it does not cancel it."""
    if not future.done():
        await Bell.after(future).wait(timeout)
    return future.result(timeout=0)
