"""A plan is a federation's whole algorithm: the strategy, with compression and privacy added."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.ports.policy import Sampler, Stopping
from fedcore.ports.stage import ServerContext, Stage, Update
from fedcore.weights import Weights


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


class StrategyLike(Protocol):
    @property
    def stages(self) -> tuple[Stage, ...]: ...
    @property
    def aggregator(self) -> Aggregator | None: ...
    @property
    def pacing(self) -> CohortScheduler | None: ...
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

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.strategy.stages, *self.protection, *self.compression, *self.masking)


class Mechanism(Protocol):
    """A privacy mechanism."""

    def adapt(self, plan: Plan) -> Plan:
        """Add this mechanism to the plan, or raise `UnsoundMix` with the reason."""
