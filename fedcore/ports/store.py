"""What policies, samplers and users may ask of a run's log."""

from collections.abc import Callable, Hashable
from typing import Protocol, runtime_checkable

from typing_extensions import TypeVar

from fedcore.events import Event
from fedcore.metrics import Direction, Split
from fedcore.weights import Weights

E = TypeVar("E", bound=Event, default=Event)
S = TypeVar("S")


class EventStore(Protocol):
    """Queries leave out abandoned attempts. Metrics are those of completed rounds."""

    def events(
        self, *kinds: type[E], after: int = 0, round: int | None = None, limit: int | None = None
    ) -> list[E]:
        """Events of these kinds (or all) with a `seq` above `after`, in order."""

    def last(self, kind: type[E]) -> E | None:
        """The newest event of one kind."""

    def find_metric(self, name: str, round: int, split: Split = "test") -> float | None:
        """The round's merged value, or None in a gap."""

    def find_round(
        self, name: str, direction: Direction | None = None, split: Split = "test"
    ) -> int | None:
        """The round with the best value; the earliest wins a tie, and NaN never wins."""

    def series(self, name: str, split: Split = "test", *, after: int = 0) -> dict[int, float]:
        """Round to merged value, ascending, for the rounds above `after`."""

    def fold(
        self, key: Hashable, name: str, split: Split, start: S, step: Callable[[S, int, float], S]
    ) -> S:
        """Fold `step(state, round, value)` over a series.

        The store remembers under `key` how far it got, so a policy that asks every round pays
        for one step, holds no state of its own, and gets the same answer after a restart.
        """

    def checkpoints(self) -> list[int]:
        """The rounds whose weights are kept, ascending."""

    def load(self, round: int) -> Weights:
        """The weights after a round that is kept."""


@runtime_checkable
class CheckpointIndex(Protocol):
    """A store that can name some of its checkpoints without going through all of them."""

    def checkpoints_up_to(self, round: int) -> list[int]: ...

    def checkpoints_between_multiples(self, n: int) -> list[int]:
        """Those whose round is no multiple of `n`."""
