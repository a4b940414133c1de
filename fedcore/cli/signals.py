"""Ctrl-C and a cluster's pre-emption signals all end a command in the same, resumable way."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@contextmanager
def on_stop(react: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `react` with the number of each SIGINT, SIGTERM or SIGUSR1.

    Outside the main thread, which alone gets signals, it does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {stop: signal.signal(stop, lambda number, _: react(number)) for stop in _STOPS}
    try:
        yield
    finally:
        for stop, handler in before.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Make the first stop signal a `KeyboardInterrupt`.

    Schedulers and launchers repeat theirs, which must not cut the clean-up short; only a person's
    second Ctrl-C does.
    """
    heard = False

    def interrupt(number: int) -> None:
        nonlocal heard
        repeated, heard = heard, True
        if not repeated or number == signal.SIGINT:
            raise KeyboardInterrupt

    with on_stop(interrupt):
        yield


@contextmanager
def postponed_stops() -> Iterator[None]:
    """Hold the first stop signal back until the block is over. A second Ctrl-C does not wait."""
    heard: list[int] = []

    def hold(number: int) -> None:
        if heard and number == signal.SIGINT:
            raise KeyboardInterrupt
        heard.append(number)

    try:
        with on_stop(hold):
            yield
    finally:
        if heard:
            signal.raise_signal(heard[0])
