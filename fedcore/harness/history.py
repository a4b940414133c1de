"""A run's course, round by round, read from its log."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct, structs

from fedcore import events, open_run
from fedcore.errors import InvalidInput
from fedcore.metrics import Direction, Metrics, Split
from fedcore.ports.store import EventStore
from fedcore.stores import Store
from fedcore.stores.paging import paged

SERVED = "served"
"""An empty asset, which marks a run whose clients are real sites."""
AT_CLIENTS = "clients/"
"""What the clients' metric starts with where the central test has one of the same name."""

_USUAL: dict[str, Direction] = {"accuracy": "highest", "loss": "lowest"}


class RoundSummary(Struct, frozen=True, kw_only=True):
    """A completed round. Its costs count from the start of the run."""

    round: int
    seconds: float
    bytes: int
    """Of accepted updates."""
    metrics: Metrics

    @property
    def simulated_time(self) -> float | None:
        return self.metrics.get("train", {}).get("simulated_time")


class Measure(Struct, frozen=True):
    """The metric by which rounds and runs are compared."""

    name: str
    direction: Direction
    split: Split = "test"

    @classmethod
    def usual(cls, metrics: Metrics, split: Split = "test") -> "Measure":
        """The accuracy if a round has one, and otherwise the loss; the sites' own if they test."""
        return cls._first(metrics.get(split, {}).__contains__, (AT_CLIENTS, ""), split)

    @classmethod
    def leading(cls, store: EventStore, *, served: bool) -> "Measure":
        """The same for a whole run. In a simulation, the central test leads."""

        def measured(name: str) -> bool:
            return store.find_round(name, "lowest") is not None

        return cls._first(measured, (AT_CLIENTS, "") if served else ("",), "test")

    @classmethod
    def _first(cls, has: Callable[[str], bool], prefixes: Iterable[str], split: Split) -> "Measure":
        known = (cls(p + name, way, split) for p in prefixes for name, way in _USUAL.items())
        return next((each for each in known if has(each.name)), cls("loss", "lowest", split))

    def of(self, point: RoundSummary) -> float | None:
        value = point.metrics.get(self.split, {}).get(self.name)
        return value if value is not None and math.isfinite(value) else None

    def score(self, value: float) -> float:
        """Higher is better."""
        return value if self.direction == "highest" else -value

    def __str__(self) -> str:
        return f"{self.split} {self.name}"


def has_started(run_dir: Path) -> bool:
    try:
        with open_run(run_dir) as store:
            return store.last(events.RunStarted) is not None
    except InvalidInput:  # The engine says what is wrong, if a run cannot start there.
        return False


def history(store: Store) -> list[RoundSummary]:
    sent: Counter[int] = Counter()
    for update in paged(store, events.UpdateAccepted):
        sent[update.round] += update.bytes
    points, total = [], 0
    for done in paged(store, events.RoundCompleted):
        total += sent[done.round]
        points.append(
            RoundSummary(round=done.round, seconds=done.elapsed, bytes=total, metrics=done.metrics)
        )
    if points:
        points[-1] = structs.replace(points[-1], metrics=store.final_metrics())
    return points


def ending(store: EventStore) -> events.RunFinished | None:
    """Give the event that ended a run's newest start, or None if it is going or was killed."""
    started, finished = store.last(events.RunStarted), store.last(events.RunFinished)
    return finished if started and finished and finished.seq > started.seq else None


class Best(Struct, frozen=True):
    round: int
    metric: str
    value: float
    path: str


def best_checkpoint(store: Store, run_dir: Path) -> Best | None:
    """Find the kept checkpoint with the best test accuracy, or else the lowest test loss.

    The earliest wins a tie. In a served run, the sites' own tests count before a central one.
    """
    measure = Measure.leading(store, served=True)
    if measure.name.startswith(AT_CLIENTS) and SERVED not in store.assets():
        measure = Measure.leading(store, served=False)
    values = {round: store.find_metric(measure.name, round) for round in store.checkpoints()}
    usable = {round: v for round, v in values.items() if v is not None and math.isfinite(v)}
    if not usable:
        return None
    round = max(usable, key=lambda round: measure.score(usable[round]))
    saved = store.events(events.CheckpointSaved, round=round)[-1]
    return Best(round, str(measure), usable[round], str(run_dir / (saved.path or "")))


def latest_metrics(store: Store) -> Metrics:
    """The last round's metrics, with the newest test's if that round had none."""
    metrics = store.final_metrics()
    if "test" not in metrics:
        for done in paged(store, events.RoundCompleted):
            if "test" in done.metrics:
                metrics["test"] = done.metrics["test"]
    return metrics
