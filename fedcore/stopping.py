"""Rules that end a run before its last round. Pass one, or a list, as `stopping=`.

A rule that follows a metric takes its `name`, its `split`, and the `direction` in which it
improves: `"lowest"` or `"highest"`, which may be left out only for `"loss"`. It passes over rounds
without the metric, and NaN is never an improvement.

Your own rule needs only the method of [`Stopping`][fedcore.ports.policy.Stopping].
"""

import math

from msgspec import Struct

from fedcore.events import RoundCompleted
from fedcore.metrics import Direction, Split, as_cost, check_split, direction_of
from fedcore.ports.store import EventStore
from fedcore.settings import checks

__all__ = ["EarlyStopping", "TargetMetric", "TimeBudget"]


class EarlyStopping(Struct, frozen=True):
    """Stops once `patience` values of a metric in a row have not beaten the best so far."""

    name: str = "loss"
    direction: Direction | None = None
    split: Split = "test"
    patience: int = 5
    min_delta: float = 0.0
    """A value must beat the best by more than this."""
    warmup: int = 0
    """The run is not stopped within this many first rounds."""

    def __post_init__(self) -> None:
        direction_of(self.name, self.direction)
        check_split(self.split)
        checks.whole_number("patience", self.patience, at_least=1)
        checks.whole_number("warmup", self.warmup, at_least=0)
        checks.number("min_delta", self.min_delta, at_least=0)

    def stopping(self, round: int, store: EventStore) -> str | None:
        """The reason to stop after `round`, if the metric has stalled."""
        _, stale = store.fold(self, self.name, self.split, (math.inf, 0), self._step)
        if round > self.warmup and stale >= self.patience:
            return f"early stopping: {self.split} {self.name} has not improved in {stale} values"
        return None

    def _step(self, state: tuple[float, int], round: int, value: float) -> tuple[float, int]:
        best, stale = state
        cost = as_cost(value, self.name, self.direction)
        return (cost, 0) if cost < best - self.min_delta else (best, stale + 1)


class TargetMetric(Struct, frozen=True):
    """Stops once a metric is at least as good as `target`."""

    name: str
    target: float
    direction: Direction | None = None
    split: Split = "test"

    def __post_init__(self) -> None:
        direction_of(self.name, self.direction)
        check_split(self.split)
        checks.number("target", self.target)

    def stopping(self, round: int, store: EventStore) -> str | None:
        """The reason to stop after `round`, if it reached the target."""
        value = store.find_metric(self.name, round, self.split)
        if value is not None and as_cost(value - self.target, self.name, self.direction) <= 0:
            return f"target reached: {self.split} {self.name} is {value:.6g}"
        return None


class TimeBudget(Struct, frozen=True):
    """Starts no further round once the completed ones took `seconds`, counted across restarts."""

    seconds: float

    def __post_init__(self) -> None:
        checks.number("seconds", self.seconds, above=0)

    def stopping(self, round: int, store: EventStore) -> str | None:
        """The reason to stop after `round`, if the time is spent."""
        last = store.last(RoundCompleted)
        if last is not None and last.elapsed >= self.seconds:
            return f"time budget of {self.seconds:g} seconds spent"
        return None
