"""A plan is a federation's whole algorithm: the strategy, with compression and privacy added."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct
from torch import nn

from fedcore.clients import ClientId
from fedcore.ports.policy import Sampler, Stopping
from fedcore.ports.stage import ServerContext, Stage, Update
from fedcore.ports.task import Task
from fedcore.weights import Weights

ENDLESS = 2**62
"""The `rounds` of a run that goes on until it is stopped."""


class Aggregator(Protocol):
    """A rule that needs every update at once, such as a median. It replaces the weighted mean."""

    def aggregate(self, updates: Sequence[Update], server: ServerContext) -> Weights:
        """The round's delta, from at least one update. They are on the CPU, in cohort order."""


class Cohort(Struct, frozen=True):
    """Who trains in a round, and from which weights."""

    clients: Sequence[ClientId]
    """Each client at most once."""
    staleness: dict[ClientId, int] = {}
    """For a client that does not start from the newest weights, how many rounds older its are."""
    retain: frozenset[int] = frozenset()
    """The rounds whose resulting weights later lineups need; 0 is the starting model."""


class CohortScheduler(Protocol):
    """Decides whose updates make up each round. Without one, that is the sampled cohort."""

    def lineup(
        self, size: int, sample: Callable[[int, int], Sequence[ClientId]], server: ServerContext
    ) -> Cohort:
        """`size` is the round's cohort setting. `sample(count, n)` asks the run's sampler for
        `count` clients; each `n` gives another draw, and 0 gives the round's usual one."""


@runtime_checkable
class ArrivalScheduler(Protocol):
    """In real time: a round closes on the first updates to arrive, and the other turns go on."""

    @property
    def max_staleness(self) -> int | None: ...

    def goal(self, size: int) -> int:
        """How many updates make a round, while `size` clients train."""

    def idle_clients(
        self,
        count: int,
        busy: Set[ClientId],
        sample: Callable[[int, int], Sequence[ClientId]],
        server: ServerContext,
    ) -> Sequence[ClientId]:
        """Up to `count` clients to set out now."""

    def discount(
        self, delta: Weights, weight: float, staleness: int, start: Weights, server: ServerContext
    ) -> None:
        """Change in place an update from the weights `start`, which is multiplied by `weight`."""


@runtime_checkable
class ChecksClients(Protocol):
    """A stage, a sampler or a scheduler that cannot work with just any clients."""

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        """Raise `InvalidInput` to refuse a host's change of the clients or of the cohort."""


@runtime_checkable
class ChecksTask(Protocol):
    """A privacy mechanism that cannot work with just any task and model."""

    def check_task(self, task: Task, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidInput` to refuse them."""


class StrategyLike(Protocol):
    @property
    def stages(self) -> tuple[Stage, ...]: ...
    @property
    def aggregator(self) -> Aggregator | None: ...
    @property
    def pacing(self) -> CohortScheduler | ArrivalScheduler | None: ...
    @property
    def server_lr(self) -> float: ...


class Plan(Struct, frozen=True, kw_only=True):
    rounds: int
    population: int
    cohort: int | None
    strategy: StrategyLike
    sampler: Sampler | None = None
    """None draws uniformly without replacement."""
    quorum: int = 1
    """With 0, even a round without updates reaches `combine`, with a total of zeros."""
    protection: tuple[Stage, ...] = ()
    """Clipping and noise: after the strategy's stages, before compression."""
    compression: tuple[Stage, ...] = ()
    masking: tuple[Stage, ...] = ()
    stopping: tuple[Stopping, ...] = ()
    client_metrics: bool = True
    """If False, clients report no metrics or progress, and an example count of 1 (or 0)."""
    real_time: bool = False
    """Over-selection or a deadline lets timing decide whose updates count."""
    cohort_varies: bool = False
    """A schedule may change the cohort's size."""
    secret: str = ""
    """The name of a mechanism whose random numbers cannot be drawn again."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.strategy.stages, *self.protection, *self.compression, *self.masking)


class Mechanism(Protocol):
    """A privacy mechanism."""

    def adapt(self, plan: Plan) -> Plan:
        """Add this mechanism to the plan, or raise `UnsoundMix` with the reason."""
