"""Training several of a job's clients in one computation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct
from torch import nn

from fedcore.clients import ClientData
from fedcore.ports.stage import Capability, Stage, capabilities_of
from fedcore.results import TrainResult
from fedcore.weights import Weights


class TrainedGroup(Protocol):
    """Clients that have taken their steps. Their weights need not exist one by one."""

    @property
    def results(self) -> Sequence[TrainResult]: ...

    def norms(self) -> list[float]:
        """For each client, no less than the norm of its update; NaN if that has one."""

    def total(self, into: Weights) -> Weights:
        """Write the sum of `examples * update`, and return the counters' maximum."""

    def trained(self, number: int, into: Weights) -> None:
        """Write one client's trained tensors."""


class BlockPart(Struct, frozen=True):
    """Some of a block's clients, by their places in it."""

    places: Sequence[int]
    method: str
    """How they train and why, in words."""
    group: TrainedGroup | None = None
    """None has them trained one by one."""
    considered: bool = False
    """Without one of them, the others might have been grouped otherwise."""


def one_by_one(places: Sequence[int], reason: str, *, considered: bool = False) -> BlockPart:
    return BlockPart(places, f"one by one, because {reason}", considered=considered)


class GroupTrainer(Protocol):
    """What a task has as its `grouping`, if it can train groups. Its clients have no state."""

    def block_size(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        cohort: int,
        config: Mapping[str, Any],
    ) -> int | None:
        """From a sample of the clients, which is empty if they are lazy. None changes nothing."""

    def train_block(
        self,
        model: nn.Module,
        start: Weights,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
        proximal: float,
    ) -> Iterator[BlockPart]:
        """Each client is in one part. The model is not changed, and `start` has the weights."""


class ProximalStage(Stage, frozen=True, kw_only=True):
    """All that it does is add `mu * (weights - start)` to the gradients, as a group can itself."""

    mu: float


def stage_against_groups(stages: Sequence[Stage]) -> Stage | None:
    """One that has to see each client train."""
    others = (stage for stage in stages if not isinstance(stage, ProximalStage))
    return next((s for s in others if Capability.WRAPS_TRAINING in capabilities_of(s)), None)
