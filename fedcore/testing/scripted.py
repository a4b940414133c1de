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
    """An event store that you fill by hand, to test a policy without training.

    It answers the queries of [`EventStore`][fedcore.ports.store.EventStore] from a plain list of
    events.

    ```python
    from fedcore.events import RoundCompleted
    from fedcore.testing import ScriptedStore

    store = ScriptedStore([RoundCompleted({"test": {"loss": 0.7}}, round=1)])
    assert store.series("loss") == {1: 0.7}
    ```
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._events: list[Event] = []
        self.append(*events)

    def append(self, *events: Event) -> None:
        """Add events. One without a `seq` gets the next."""
        for event in events:
            following = self._events[-1].seq + 1 if self._events else 1
            self._events.append(structs.replace(event, seq=event.seq or following))

    def events(
        self, *kinds: Any, after: int = 0, round: int | None = None, limit: int | None = None
    ) -> list[Any]:
        """The events of these kinds (or all) with a `seq` above `after`."""
        wanted = (each for each in self._events if isinstance(each, kinds or Event))
        return [e for e in wanted if e.seq > after and round in (None, e.round)][:limit]

    def last(self, kind: type[E]) -> E | None:
        """The newest event of one kind."""
        return next(reversed(self.events(kind)), None)

    def find_metric(self, name: str, round: int, split: Split = "test") -> float | None:
        """A metric's value in one round, or None."""
        return self.series(name, split).get(round)

    def find_round(
        self, name: str, direction: Direction | None = None, split: Split = "test"
    ) -> int | None:
        """The earliest round with a metric's best value."""
        best = min if direction_of(name, direction) == "lowest" else max
        values = {at: v for at, v in self.series(name, split).items() if not math.isnan(v)}
        return best(values, key=values.__getitem__, default=None)

    def series(self, name: str, split: Split = "test", *, after: int = 0) -> dict[int, float]:
        """A metric's values by round, from the `RoundCompleted` events."""
        return {
            event.round: event.metrics[split][name]
            for event in self.events(RoundCompleted)
            if event.round > after and name in event.metrics.get(split, {})
        }

    def fold(
        self, key: Hashable, name: str, split: Split, start: S, step: Callable[[S, int, float], S]
    ) -> S:
        """Fold `step` over a series, from its start each time."""
        for round, value in self.series(name, split).items():
            start = step(start, round, value)
        return start

    def checkpoints(self) -> list[int]:
        """The rounds that were saved and not deleted since."""
        newest = {each.round: each for each in self.events(CheckpointSaved, CheckpointDeleted)}
        return sorted(at for at, event in newest.items() if isinstance(event, CheckpointSaved))

    def load(self, round: int) -> Weights:
        """A script has no weights, so a kept round's are empty."""
        if round not in self.checkpoints():
            raise InvalidInput(f"There is no checkpoint of round {round} in this script.")
        return {}
