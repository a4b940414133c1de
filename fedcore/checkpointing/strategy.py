"""The base of checkpointing strategies, and their composition."""

from abc import ABC, abstractmethod
from typing import Self, cast

from fedcore.errors import InvalidInput
from fedcore.ports.policy import Checkpointing, Delete, Save
from fedcore.ports.store import EventStore


class CheckpointingStrategy(ABC):
    """The base of checkpointing strategies. Subclass it to write your own, and to get `|`.

    A strategy only returns actions, and the engine performs them. It must answer from its arguments
    alone, because it is asked again after a crash.

    ```python
    from fedcore.checkpointing import CheckpointingStrategy, Delete, Save


    class KeepPowersOfTwo(CheckpointingStrategy):
        def checkpointing(self, round, store):
            unwanted = [Delete(kept) for kept in store.checkpoints() if kept.bit_count() > 1]
            return [Save(), *unwanted] if round.bit_count() == 1 else unwanted
    ```
    """

    @abstractmethod
    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        """Return `Save()` to keep the `round` that just completed, and on every call a `Delete` for
        each kept round that this strategy does not want."""

    def __or__(self, other: Checkpointing) -> "ComposedCheckpointingStrategy":
        return ComposedCheckpointingStrategy(self, other)

    def __ror__(self, other: Checkpointing) -> "ComposedCheckpointingStrategy":
        return ComposedCheckpointingStrategy(other, self)


class RetentionRule(CheckpointingStrategy):
    """A strategy that can judge one round at a time, so its cost need not grow with those kept."""

    rank = 2
    """Of several composed rules, only the one with the lowest rank is asked for its candidates."""

    @abstractmethod
    def keeps(self, kept: int, round: int, store: EventStore) -> bool | None:
        """Whether to keep the round `kept` once `round` is completed. None leaves it as it is."""

    def candidates(self, round: int, store: EventStore) -> list[int]:
        """The kept rounds that it might delete."""
        return store.checkpoints()

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        unwanted = [
            k for k in self.candidates(round, store) if self.keeps(k, round, store) is False
        ]
        return actions(bool(self.keeps(round, round, store)), unwanted)


class ComposedCheckpointingStrategy(CheckpointingStrategy):
    """Keeps whatever any of its `children` keeps. `a | b` makes one."""

    def __init__(self, *children: Checkpointing) -> None:
        if not children or not all(hasattr(child, "checkpointing") for child in children):
            raise InvalidInput(
                "Compose one or more checkpointing strategies, such as KeepLastN(1)."
            )
        self.children = children

    @staticmethod
    def builder() -> "_Builder":
        """Compose step by step: `builder().add(a).add(b).build()`."""
        return _Builder()

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        rules, wishes = list[RetentionRule](), []
        for child in (leaf for each in self.children for leaf in _leaves(each)):
            if getattr(type(child), "checkpointing", None) is RetentionRule.checkpointing:
                rules.append(cast(RetentionRule, child))
            else:
                wishes.append(child.checkpointing(round, store))
        lists = [{each.round for each in wish if isinstance(each, Delete)} for wish in wishes]
        if rules:
            lists.append(set(min(rules, key=lambda rule: rule.rank).candidates(round, store)))
        unwanted = [
            kept
            for kept in sorted(set.intersection(*lists))
            if all(rule.keeps(kept, round, store) is False for rule in rules)
        ]
        saves = any(rule.keeps(round, round, store) for rule in rules)
        return actions(saves or any(Save() in wish for wish in wishes), unwanted)


class DefaultRetention(ComposedCheckpointingStrategy):
    """A strategy that the user did not choose, and that so deletes only what it has saved."""

    def __init__(self, label: str, *children: Checkpointing) -> None:
        super().__init__(*children)
        self.label = label


def _leaves(strategy: Checkpointing) -> list[Checkpointing]:
    if (
        getattr(type(strategy), "checkpointing", None)
        is not ComposedCheckpointingStrategy.checkpointing
    ):
        return [strategy]
    children = cast(ComposedCheckpointingStrategy, strategy).children
    return [leaf for child in children for leaf in _leaves(child)]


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
