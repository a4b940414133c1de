"""The built-in strategies. They remember nothing, so a restart cannot make them forget."""

from dataclasses import dataclass

from fedcore.checkpointing.strategy import CheckpointingStrategy, actions
from fedcore.metrics import Direction, Split, check_split, direction_of
from fedcore.ports.policy import Delete, Save
from fedcore.ports.store import EventStore
from fedcore.settings import checks


@dataclass(frozen=True)
class KeepLastN(CheckpointingStrategy):
    n: int

    def __post_init__(self) -> None:
        checks.whole_number("KeepLastN's n", self.n, at_least=1)

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        return actions(True, [kept for kept in store.checkpoints() if kept <= round - self.n])


@dataclass(frozen=True)
class KeepEvery(CheckpointingStrategy):
    """Keeps rounds n, 2n, 3n and so on."""

    n: int

    def __post_init__(self) -> None:
        checks.whole_number("KeepEvery's n", self.n, at_least=1)

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        return actions(round % self.n == 0, [kept for kept in store.checkpoints() if kept % self.n])


@dataclass(frozen=True)
class KeepBest(CheckpointingStrategy):
    """Keeps the round with the best value of a metric; the earliest wins a tie."""

    name: str
    direction: Direction | None = None
    split: Split = "test"

    def __post_init__(self) -> None:
        direction_of(self.name, self.direction)
        check_split(self.split)

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        best = store.find_round(self.name, self.direction, self.split)
        if best is None:  # No value yet, or only NaN: nothing is known to be worse than another.
            return []
        return actions(best == round, [kept for kept in store.checkpoints() if kept != best])
