"""A simulated clock, on which each client needs a time of its own for one turn.

Nothing waits in real time, so a run on this clock is reproducible and resumes exactly. Each round
logs the clock's reading as the "train" metric "simulated_time".
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.ports.plan import Cohort
from fedcore.ports.stage import ServerContext
from fedcore.seeds import numpy_generator
from fedcore.settings.checks import number, plain
from fedcore.strategies.strategy import Strategy

Sample: TypeAlias = Callable[[int, int], Sequence[ClientId]]
Speeds: TypeAlias = Mapping[str, float] | Mapping[int, float]


@identifier("Clock")
class SimulatedClock(Struct, frozen=True):
    spread: float
    speeds: dict[str, float] | None
    """By the client's name as text, which is all that an experiment file can say."""

    @classmethod
    def of(cls, spread: float, speeds: Speeds | None) -> Self:
        spread = number("spread", spread, at_least=0, at_most=10)
        if speeds is None:
            return cls(spread, None)
        if not isinstance(speeds := plain(speeds), Mapping):
            raise InvalidInput(f"speeds must map each client's name to a number, not {speeds!r}.")
        checked = {str(c): number(f"The speed of {c!r}", s, above=0) for c, s in speeds.items()}
        return cls(spread, checked)

    def duration(self, client: ClientId, seed: int) -> float:
        if self.speeds is None:
            return numpy_generator(seed, "speed", client=client).lognormal(0, self.spread)
        if str(client) not in self.speeds:
            raise InvalidInput(f"speeds lacks the client {client!r}. Give every client a speed.")
        return 1 / self.speeds[str(client)]

    def check_clients(self, clients: Sequence[ClientId]) -> None:
        for client in () if self.speeds is None else clients:
            self.duration(client, 0)

    def read(self, server: ServerContext) -> float:
        return float(server.state.get("time", 0.0))

    def advance(self, time: float, server: ServerContext) -> None:
        server.state["time"] = time
        server.log("simulated_time", time)


@identifier("Synchronous")
class Synchronous(Strategy):
    """FedAvg on a simulated clock, to compare with `FedBuff`.

    A round lasts as long as its slowest client, and logs the clock as the "train" metric
    `simulated_time`. Nothing waits in real time.

    Args:
        spread: Without `speeds`, each client's time is drawn once from the seed. Its logarithm is
            normal around 0, with this standard deviation.
        speeds: Every client's speed, by name, including those that a host will add later. A turn
            takes `1 / speed`.
        server_lr: The factor on the step.
    """

    def __init__(
        self, *, spread: float = 1.0, speeds: Speeds | None = None, server_lr: float = 1.0
    ) -> None:
        super().__init__(
            pacing=SynchronousScheduler(SimulatedClock.of(spread, speeds)), server_lr=server_lr
        )


@identifier("Lockstep")
class SynchronousScheduler(Struct, frozen=True):
    clock: SimulatedClock

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        self.clock.check_clients(clients)

    def lineup(self, size: int, sample: Sample, server: ServerContext) -> Cohort:
        cohort = sample(size, 0)
        slowest = max((self.clock.duration(client, server.seed) for client in cohort), default=0.0)
        self.clock.advance(self.clock.read(server) + slowest, server)
        return Cohort(cohort)
