"""The built-in strategies. They keep no state, so they give the same answers after a restart."""

from dataclasses import dataclass

from fedcore.checkpointing.strategy import RetentionRule
from fedcore.metrics import Direction, Split, check_split, direction_of
from fedcore.ports.store import CheckpointIndex, EventStore
from fedcore.settings import checks


@dataclass(frozen=True)
class KeepLastN(RetentionRule):
    """Keeps the last `n` rounds."""

    n: int

    rank = 1

    def __post_init__(self) -> None:
        checks.whole_number("KeepLastN's n", self.n, at_least=1)

    def keeps(self, kept: int, round: int, store: EventStore) -> bool | None:
        """Whether `kept` is one of the `n` rounds up to `round`."""
        return kept > round - self.n

    def candidates(self, round: int, store: EventStore) -> list[int]:
        """The checkpoints before the last `n` rounds, which it would delete."""
        if isinstance(store, CheckpointIndex):
            return store.checkpoints_up_to(round - self.n)
        return store.checkpoints()


@dataclass(frozen=True)
class KeepEvery(RetentionRule):
    """Keeps the rounds `n`, `2n`, `3n` and so on."""

    n: int

    rank = 0

    def __post_init__(self) -> None:
        checks.whole_number("KeepEvery's n", self.n, at_least=1)

    def keeps(self, kept: int, round: int, store: EventStore) -> bool | None:
        """Whether `kept` is a multiple of `n`."""
        return kept % self.n == 0

    def candidates(self, round: int, store: EventStore) -> list[int]:
        """The checkpoints between the multiples of `n`, which it would delete."""
        if isinstance(store, CheckpointIndex):
            return store.checkpoints_between_multiples(self.n)
        return store.checkpoints()


@dataclass(frozen=True)
class KeepBest(RetentionRule):
    """Keeps the round with the best value of a metric.

    The earliest round wins a tie. Until the metric has a value that is not NaN, it neither saves
    nor deletes anything.
    """

    name: str
    """The metric."""
    direction: Direction | None = None
    """`"lowest"` or `"highest"`. It may be left out only for `"loss"`."""
    split: Split = "test"

    def __post_init__(self) -> None:
        direction_of(self.name, self.direction)
        check_split(self.split)

    def keeps(self, kept: int, round: int, store: EventStore) -> bool | None:
        """Whether `kept` is the best round so far, or None while no round is."""
        best = store.find_round(self.name, self.direction, self.split)
        # With no value yet, or only NaN, nothing is known to be worse than another.
        return None if best is None else kept == best
