"""The base of checkpointing strategies, and their composition."""

from abc import ABC, abstractmethod
from typing import Self

from fedcore.errors import InvalidInput
from fedcore.ports.policy import Checkpointing, Delete, Save
from fedcore.ports.store import EventStore


class CheckpointingStrategy(ABC):
    @abstractmethod
    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        """`Save()` to keep this round, and a `Delete` for every kept round that is not wanted."""

    def __or__(self, other: Checkpointing) -> "ComposedCheckpointingStrategy":
        return ComposedCheckpointingStrategy(self, other)

    def __ror__(self, other: Checkpointing) -> "ComposedCheckpointingStrategy":
        return ComposedCheckpointingStrategy(other, self)


class ComposedCheckpointingStrategy(CheckpointingStrategy):
    """Saves when any child saves, and deletes what every child has let go."""

    def __init__(self, *children: Checkpointing) -> None:
        if not children or not all(hasattr(child, "checkpointing") for child in children):
            raise InvalidInput(
                "Compose one or more checkpointing strategies, such as KeepLastN(1)."
            )
        self.children = children

    @staticmethod
    def builder() -> "_Builder":
        return _Builder()

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        wishes = [child.checkpointing(round, store) for child in self.children]
        unwanted = [{each.round for each in wish if isinstance(each, Delete)} for wish in wishes]
        return actions(any(Save() in wish for wish in wishes), sorted(set.intersection(*unwanted)))


class _Builder:
    def __init__(self) -> None:
        self._children: list[Checkpointing] = []

    def add(self, strategy: Checkpointing) -> Self:
        self._children.append(strategy)
        return self

    def build(self) -> ComposedCheckpointingStrategy:
        return ComposedCheckpointingStrategy(*self._children)


def actions(save: bool, unwanted: list[int]) -> list[Save | Delete]:
    return [*([Save()] if save else []), *map(Delete, unwanted)]
