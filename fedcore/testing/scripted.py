"""An event store whose history is written by hand, for testing policies without training."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec import structs

from fedcore.errors import InvalidInput
from fedcore.events import CheckpointDeleted, CheckpointSaved, Event, RoundCompleted
from fedcore.metrics import Direction, Split, direction_of
from fedcore.ports.store import E, S
from fedcore.weights import Weights


class ScriptedStore:
    """Answers every query by reading a plain list of events, so it is slow and plainly right."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._events: list[Event] = []
        self.append(*events)

    def append(self, *events: Event) -> None:
        """Events without a `seq` get the next one."""
        for event in events:
            following = self._events[-1].seq + 1 if self._events else 1
            self._events.append(structs.replace(event, seq=event.seq or following))

    def events(
        self, *kinds: Any, after: int = 0, round: int | None = None, limit: int | None = None
    ) -> list[Any]:
        wanted = (each for each in self._events if isinstance(each, kinds or Event))
        return [e for e in wanted if e.seq > after and round in (None, e.round)][:limit]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.events(kind)), None)

    def find_metric(self, name: str, round: int, split: Split = "test") -> float | None:
        return self.series(name, split).get(round)

    def find_round(
        self, name: str, direction: Direction | None = None, split: Split = "test"
    ) -> int | None:
        best = min if direction_of(name, direction) == "lowest" else max
        values = {at: v for at, v in self.series(name, split).items() if not math.isnan(v)}
        return best(values, key=values.__getitem__, default=None)

    def series(self, name: str, split: Split = "test", *, after: int = 0) -> dict[int, float]:
        return {
            event.round: event.metrics[split][name]
            for event in self.events(RoundCompleted)
            if event.round > after and name in event.metrics.get(split, {})
        }

    def fold(
        self, key: Hashable, name: str, split: Split, start: S, step: Callable[[S, int, float], S]
    ) -> S:
        for round, value in self.series(name, split).items():
            start = step(start, round, value)
        return start

    def checkpoints(self) -> list[int]:
        newest = {each.round: each for each in self.events(CheckpointSaved, CheckpointDeleted)}
        return sorted(at for at, event in newest.items() if isinstance(event, CheckpointSaved))

    def load(self, round: int) -> Weights:
        """A script has no weights, so a kept round's are empty."""
        if round not in self.checkpoints():
            raise InvalidInput(f"There is no checkpoint of round {round} in this script.")
        return {}
