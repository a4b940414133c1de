"""FedBuff (Nguyen et al., 2022): the server steps once a few updates are in, however old.

Who finishes when follows from the simulated clock alone. So a client is really trained only in
the round in which its update arrives, from the weights that were the newest when it set out.
"""

import heapq
import math
from typing import NamedTuple

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.ports.plan import Cohort
from fedcore.ports.stage import Capability, ReceiveContext, ServerContext, Stage, Update
from fedcore.seeds import numpy_generator
from fedcore.settings.checks import number, whole_number
from fedcore.strategies.clock import Sample, SimulatedClock, Speeds
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights


@identifier("FedBuff")
class FedBuff(Strategy):
    """`cohort` clients train at any time, and each `buffer` updates make a round.

    `buffer` defaults to half the cohort, and at most 10. An update that is `s` rounds stale is
    scaled by (1 + s) ** -`discount`, and a turn is called off once it would be more than
    `max_staleness` rounds stale. `spread` and `speeds` are as in `Synchronous`.
    """

    def __init__(
        self,
        *,
        buffer: int | None = None,
        max_staleness: int | None = None,
        discount: float = 0.5,
        spread: float = 1.0,
        speeds: Speeds | None = None,
        server_lr: float = 1.0,
    ) -> None:
        if buffer is not None:
            buffer = whole_number("buffer", buffer, at_least=1)
        if max_staleness is not None:
            max_staleness = whole_number("max_staleness", max_staleness, at_least=0)
        super().__init__(
            StalenessDiscount(exponent=number("discount", discount, at_least=0)),
            pacing=BufferedScheduler(SimulatedClock.of(spread, speeds), buffer, max_staleness),
            server_lr=server_lr,
        )


@identifier("StalenessDiscount")
class StalenessDiscount(Stage, frozen=True, kw_only=True):
    capabilities = Capability.ANNOUNCES | Capability.RECEIVES

    exponent: float

    def announce(self, server: ServerContext) -> Weights:
        return {name: server.weights[name] for name in server.layout.having("buffer")}

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        if receipt.staleness:
            for name in receipt.layout.having("parameter"):
                update.delta[name].mul_((1 + receipt.staleness) ** -self.exponent)
            # A buffer is a measurement and not a step. An old fall of a BatchNorm variance, made
            # again from its newer value, could end below zero; so aim at what the client measured.
            for name, newest in receipt.announced.items():
                delta = update.delta[name]
                delta.add_(receipt.weights[name].to(delta) - newest.to(delta))
        return update


class _RunningClient(NamedTuple):
    ends: float
    client: ClientId
    version: int
    """The round whose weights it started from."""


@identifier("Buffered")
class BufferedScheduler(Struct, frozen=True):
    clock: SimulatedClock
    buffer: int | None
    max_staleness: int | None

    def lineup(self, size: int, sample: Sample, server: ServerContext) -> Cohort:
        goal = self.buffer or min(math.ceil(size / 2), 10)
        if goal > server.population:
            raise InvalidInput(
                f"FedBuff's buffer is {goal}, but there are only {server.population} clients, "
                "and each sends one update to a round. Lower buffer."
            )
        now, newest = self.clock.read(server), server.round - 1
        running = sorted(_RunningClient(*turn) for turn in server.state.get("running", ()))
        running = [turn for turn in running if turn.client in server.clients]
        # The last to arrive is replaced in the next round, by a client with the next weights.
        waiting = _idle_clients(size - len(running) + goal - 1, running, sample, server)
        arrived: list[_RunningClient] = []
        while len(arrived) < goal:
            while waiting and len(running) < size:
                client = waiting.pop()
                ends = now + self.clock.duration(client, server.seed)
                heapq.heappush(running, _RunningClient(ends, client, newest))
            if not running:
                break
            arrived.append(heapq.heappop(running))
            now = arrived[-1].ends
        if self.max_staleness is not None:
            running = [t for t in running if server.round - t.version <= self.max_staleness]
        server.state["running"] = [tuple(turn) for turn in running]
        self.clock.advance(now, server)
        if arrived:
            server.log("staleness", sum(newest - turn.version for turn in arrived) / len(arrived))
        return Cohort(
            clients=[turn.client for turn in arrived],
            staleness={t.client: newest - t.version for t in arrived if t.version < newest},
            retain=frozenset(turn.version for turn in running),
        )


def _idle_clients(
    count: int, running: list[_RunningClient], sample: Sample, server: ServerContext
) -> list[ClientId]:
    """Up to `count` of the sampler's clients that are not training, with the first to go last."""
    generator = numpy_generator(server.seed, "refill", server.round)
    busy = {turn.client for turn in running}
    idle: list[ClientId] = []
    # The sampler does not know who is busy. If its usual draw falls short, a wider one cannot.
    for attempt, wanted in enumerate((count, count + len(busy))):
        if len(idle) < count:
            drawn = sample(min(wanted, server.population), attempt)
            idle += [drawn[i] for i in generator.permutation(len(drawn)) if drawn[i] not in busy]
            busy.update(idle)
    return idle[:count][::-1]
