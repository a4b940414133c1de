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
    def results(self) -> Sequence[TrainResult]:
        """Each client's result, in order."""

    def norms(self) -> list[float]:
        """Give an upper bound on the norm of each client's update, or NaN if it has a NaN."""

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
    """They were candidates for a group, so without one of them the others might have been grouped
    otherwise."""


def one_by_one(places: Sequence[int], reason: str, *, considered: bool = False) -> BlockPart:
    """Make a part whose clients train one by one, for this reason."""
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
        """Suggest how many clients a block should have, or None for the usual number.

        `clients` is a sample, which is empty if their data is loaded lazily.
        """

    def train_block(
        self,
        model: nn.Module,
        start: Weights,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
        proximal: float,
    ) -> Iterator[BlockPart]:
        """Split a block into parts, each client in one, and train those that are groups.

        `start` has the global weights, and the model must not be changed. `proximal` is FedProx's
        `mu`, or 0.
        """


class ProximalStage(Stage, frozen=True, kw_only=True):
    """A stage that only adds `mu * (weights - start)` to the gradients.

    A group can do that by itself, so such a stage does not make clients train one by one.
    """

    mu: float


def stage_against_groups(stages: Sequence[Stage]) -> Stage | None:
    """Find a stage that must see each client train, and so rules out groups."""
    others = (stage for stage in stages if not isinstance(stage, ProximalStage))
    return next((s for s in others if Capability.WRAPS_TRAINING in capabilities_of(s)), None)
