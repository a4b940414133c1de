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
    """The reading side of a run's log.

    Queries leave out attempts that a crash abandoned, and metrics are those of completed rounds.
    The engine always writes its own log, so another store is another way to read a run, such as
    over a network.
    """

    def events(
        self, *kinds: type[E], after: int = 0, round: int | None = None, limit: int | None = None
    ) -> list[E]:
        """List events, in the order of the log.

        Args:
            *kinds: The classes of event to list. Without any, all are listed.
            after: Only those with a `seq` above this.
            round: Only those of this round.
            limit: The most to return.
        """

    def last(self, kind: type[E]) -> E | None:
        """Give the newest event of one kind, or None if there is none."""

    def find_metric(self, name: str, round: int, split: Split = "test") -> float | None:
        """Give a metric's value in one round, merged over the clients, or None if it has none."""

    def find_round(
        self, name: str, direction: Direction | None = None, split: Split = "test"
    ) -> int | None:
        """Find the round with a metric's best value, or None if no round has one.

        `direction` is "lowest" or "highest", and may be left out for "loss". The earliest round
        wins a tie, and NaN never wins.
        """

    def series(self, name: str, split: Split = "test", *, after: int = 0) -> dict[int, float]:
        """Give a metric's merged values by round, ascending, for the rounds above `after`."""

    def fold(
        self, key: Hashable, name: str, split: Split, start: S, step: Callable[[S, int, float], S]
    ) -> S:
        """Fold `step(state, round, value)` over a metric's series, beginning with `start`.

        The store remembers under `key` how far it got. So a policy that asks in every round pays
        for one step, holds no state of its own, and gets the same answer after a restart.
        """

    def checkpoints(self) -> list[int]:
        """List the rounds whose weights are kept, ascending."""

    def load(self, round: int) -> Weights:
        """Load the weights after a round that is kept."""


@runtime_checkable
class CheckpointIndex(Protocol):
    """A store that can name some of its checkpoints without going through all of them."""

    def checkpoints_up_to(self, round: int) -> list[int]:
        """List the kept rounds up to and including this one."""

    def checkpoints_between_multiples(self, n: int) -> list[int]:
        """List the kept rounds that are no multiple of `n`."""
