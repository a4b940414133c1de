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
        """Compute the round's delta from at least one update.

        The updates are on the CPU, in the cohort's order. The result must fit
        `server.layout.deltas()`, and goes on to the stages' `step`. `server.state` is the
        aggregator's own, and `RoundAborted` keeps the old model.
        """


class Cohort(Struct, frozen=True):
    """Who trains in a round, and from which weights."""

    clients: Sequence[ClientId]
    """Each client at most once."""
    staleness: dict[ClientId, int] = {}
    """For a client that does not start from the newest weights, how many rounds older its are."""
    retain: frozenset[int] = frozenset()
    """The rounds whose resulting weights later cohorts will start from; 0 is the starting model."""


class CohortScheduler(Protocol):
    """Decides whose updates make up each round. Without one, that is the sampled cohort."""

    def lineup(
        self, size: int, sample: Callable[[int, int], Sequence[ClientId]], server: ServerContext
    ) -> Cohort:
        """Choose the round's clients.

        `size` is the round's `cohort` setting. `sample(count, n)` asks the run's sampler for
        `count` clients; each `n` gives another draw, and 0 gives the round's usual one.
        `server.state` is the scheduler's own, and is kept even if the round is aborted.
        """


@runtime_checkable
class ArrivalScheduler(Protocol):
    """Closes each round on the first updates to arrive in real time, while other turns go on."""

    @property
    def max_staleness(self) -> int | None:
        """An update that is more rounds stale than this is left out. None is no limit."""

    def goal(self, size: int) -> int:
        """How many updates make a round, while `size` clients train."""

    def idle_clients(
        self,
        count: int,
        busy: Set[ClientId],
        sample: Callable[[int, int], Sequence[ClientId]],
        server: ServerContext,
    ) -> Sequence[ClientId]:
        """Choose up to `count` clients, none of them `busy`, to start a turn now."""

    def discount(
        self, delta: Weights, weight: float, staleness: int, start: Weights, server: ServerContext
    ) -> None:
        """Scale down a stale delta, in place.

        It was trained from the weights `start`, and has already been multiplied by `weight`.
        """


@runtime_checkable
class ChecksClients(Protocol):
    """A stage, a sampler or a scheduler that cannot work with just any clients."""

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        """Raise `InvalidInput` to refuse a host's command that changes the clients or the cohort.

        `clients` and `cohort` are what they would be after it.
        """


@runtime_checkable
class ChecksTask(Protocol):
    """A privacy mechanism that cannot work with just any task and model."""

    def check_task(self, task: Task, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidInput` to refuse them."""


class StrategyLike(Protocol):
    """What the engine needs of a strategy. [`Strategy`][fedcore.strategies.Strategy] is one."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Its stages, in order."""

    @property
    def aggregator(self) -> Aggregator | None:
        """The rule that replaces the weighted mean, if any."""

    @property
    def pacing(self) -> CohortScheduler | ArrivalScheduler | None:
        """What decides whose updates make up a round, if not the sampler alone."""

    @property
    def server_lr(self) -> float:
        """The factor on each round's change of the parameters."""


class Plan(Struct, frozen=True, kw_only=True):
    """A federation's algorithm, as the engine runs it and as a privacy mechanism adapts it."""

    rounds: int
    """How many rounds the run has, or `ENDLESS`."""
    population: int
    """How many clients there are."""
    cohort: int | None
    """How many train in a round; None is all."""
    strategy: StrategyLike
    sampler: Sampler | None = None
    """None draws uniformly without replacement."""
    quorum: int = 1
    """The fewest updates that move the model. With 0, even a round without updates reaches
    `combine`, with a total of zeros."""
    protection: tuple[Stage, ...] = ()
    """Clipping and noise: after the strategy's stages, before compression."""
    compression: tuple[Stage, ...] = ()
    """The lossy stages."""
    masking: tuple[Stage, ...] = ()
    """Secure aggregation's stage, which comes last."""
    stopping: tuple[Stopping, ...] = ()
    """The rules that may end the run early."""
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
        """All stages, in the order in which they run."""
        return (*self.strategy.stages, *self.protection, *self.compression, *self.masking)


class Mechanism(Protocol):
    """A privacy mechanism, for `Federation(privacy=...)`."""

    def adapt(self, plan: Plan) -> Plan:
        """Add this mechanism to the plan, or raise `UnsoundMix` with the reason."""
