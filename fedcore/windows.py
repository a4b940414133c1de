"""Live statistics of a metric over the last few seconds or rounds."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from fedcore.errors import InvalidInput
from fedcore.events import Event, MetricRecorded, RoundCompleted
from fedcore.metrics import Split, check_split
from fedcore.settings import checks

__all__ = ["MetricWindow", "Window"]


class Window:
    """Statistics of a value over the last `span` of a `clock`.

    A value holds from when it is set until it is set again. The mean, minimum and maximum are NaN
    until there is one. One thread may set it while others read.
    """

    def __init__(self, span: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._span = checks.number("The window's span", span, above=0)
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque()
        self._lock = threading.Lock()

    def set(self, value: float, at: float | None = None) -> None:
        """Take a value, now or `at` a time no earlier than the last one's. NaN is ignored."""
        if not math.isnan(value):
            with self._lock:
                self._samples.append((self._clock() if at is None else at, value))
                self._expire(self._samples[-1][0])

    def history(self) -> list[tuple[float, float]]:
        """(time, value) pairs, from the value that held when the window opened to the one now."""
        now, samples = self._current()
        if not samples:
            return []
        return [(max(at, now - self._span), value) for at, value in samples] + [
            (now, samples[-1][1])
        ]

    def mean(self) -> float:
        """The mean, in which each value counts for as long as it held.

        The first value also stands for the time before it was set.
        """
        history = self.history()
        if not history:
            return math.nan
        points = [(history[-1][0] - self._span, history[0][1]), *history]
        held = [
            value * (end - at) for (at, value), (end, _) in itertools.pairwise(points) if end > at
        ]
        return sum(held) / self._span

    def minimum(self) -> float:
        """The lowest value that held within the window."""
        return min((value for _, value in self.history()), default=math.nan)

    def maximum(self) -> float:
        """The highest value that held within the window."""
        return max((value for _, value in self.history()), default=math.nan)

    def rate(self) -> float:
        """The sum of the values set within the window, for each unit of its span."""
        return sum(value for _, value in self._within()) / self._span

    def _within(self) -> list[tuple[float, float]]:
        now, samples = self._current()
        return [(at, value) for at, value in samples if at > now - self._span]

    def _current(self) -> tuple[float, list[tuple[float, float]]]:
        with self._lock:
            self._expire(now := self._clock())
            return now, list(self._samples)

    def _expire(self, now: float) -> None:
        # The newest expired sample stays: it is what held when the window opened.
        while len(self._samples) > 1 and self._samples[1][0] < now - self._span:
            self._samples.popleft()


class MetricWindow(Window):
    """A subscriber that keeps a [`Window`][fedcore.windows.Window] of one metric.

    Args:
        name: The metric.
        split: The metric's split.
        seconds: Follow every value that is recorded, those of `Context.log` too, over this time.
        rounds: Instead, follow the merged values of this many rounds. A round without the metric is
            left out.
        clock: Tells the time for `seconds`.
    """

    def __init__(
        self,
        name: str,
        split: Split = "train",
        *,
        seconds: float | None = None,
        rounds: int | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        check_split(split)
        span = seconds if rounds is None else rounds
        if span is None or None not in (seconds, rounds):
            raise InvalidInput("MetricWindow takes exactly one of seconds= and rounds=.")
        self._metric = split, name
        self._by_round = rounds is not None
        self._round = 0
        super().__init__(span, (lambda: self._round) if self._by_round else clock)

    def __call__(self, event: Event) -> None:
        split, name = self._metric
        if self._by_round and isinstance(event, RoundCompleted):
            self._round = event.round
            self.set(event.metrics.get(split, {}).get(name, math.nan))
        elif isinstance(event, MetricRecorded) and not self._by_round:
            self.set(event.value if (event.split, event.name) == self._metric else math.nan)

    def history(self) -> list[tuple[float, float]]:
        return self._within() if self._by_round else super().history()

    def mean(self) -> float:
        if not self._by_round:
            return super().mean()
        values = [value for _, value in self._within()]
        return sum(values) / len(values) if values else math.nan
