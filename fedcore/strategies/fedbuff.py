"""FedBuff (Nguyen et al., 2022): the server steps once a few updates are in, however old.

By default, who finishes when follows from a simulated clock. So a client is really trained only in
the round in which its update arrives, from the weights that were the newest when it set out.
"""

import heapq
import math
from collections.abc import Sequence, Set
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
from fedcore.weights import Layout, Weights


@identifier("FedBuff")
class FedBuff(Strategy):
    """Steps as soon as a few updates are in, however old they are (Nguyen et al., 2022).

    `cohort` clients are training at any time, and a round is the next `buffer` updates to arrive.
    The run keeps the weights that unfinished turns began from: at most one copy for each client at
    work, and at most `max_staleness`. Buffers are not discounted, and become the mean of the values
    that the clients sent.

    The turn of a client that a host has removed is dropped.

    By default time is simulated, on any executor, so a run is reproducible and resumes exactly.
    Each round logs `simulated_time` and the mean `staleness` as "train" metrics.

    With `real_time=True`, turns go on across rounds. A client that has answered starts again after
    the next commit, so a slow one holds no one up while `buffer` others keep pace. Only clients
    that are not training are tested, and a crash costs the turns under way. The result depends on
    timing, but `Federation.replay` gives the same bytes again.

    Args:
        buffer: The updates in a round, at most one from each client. The default is half the
            cohort, and at most 10.
        max_staleness: A turn that would be more rounds stale is called off, and another client
            takes its place. In real time, its update is left out when it comes.
        discount: An update that is `s` rounds stale is scaled by `(1 + s) ** -discount`.
        spread: For the simulated clock, as in `Synchronous`.
        speeds: For the simulated clock, as in `Synchronous`.
        server_lr: The factor on the step.
        real_time: Count updates as they really arrive.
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
        real_time: bool = False,
    ) -> None:
        if buffer is not None:
            buffer = whole_number("buffer", buffer, at_least=1)
        if max_staleness is not None:
            max_staleness = whole_number("max_staleness", max_staleness, at_least=0)
        discount = number("discount", discount, at_least=0)
        if real_time:
            if spread != 1 or speeds is not None:
                raise InvalidInput(
                    "spread and speeds set a simulated clock. Drop them, or real_time."
                )
            pacing = RealTimeScheduler(buffer, max_staleness, discount)
            super().__init__(pacing=pacing, server_lr=server_lr)
            return
        super().__init__(
            StalenessDiscount(exponent=discount),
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
            scale = (1 + receipt.staleness) ** -self.exponent
            _discount(update.delta, 1, scale, receipt.layout, receipt.weights, receipt.announced)
        return update


def _discount(
    delta: Weights, weight: float, scale: float, layout: Layout, start: Weights, newest: Weights
) -> None:
    for name in layout.having("parameter"):
        delta[name].mul_(scale)
    # A buffer is a measurement and not a step. An old fall of a BatchNorm variance, made again
    # from its newer value, could end below zero; so aim at what the client measured.
    for name in layout.having("buffer"):
        delta[name].add_(start[name].to(delta[name]) - newest[name].to(delta[name]), alpha=weight)


@identifier("RealTimeBuffer")
class RealTimeScheduler(Struct, frozen=True):
    buffer: int | None
    max_staleness: int | None
    exponent: float

    def goal(self, size: int) -> int:
        return self.buffer or _usual_buffer(size)

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        _check_buffer(self.goal(cohort), len(clients))

    def idle_clients(
        self, count: int, busy: Set[ClientId], sample: Sample, server: ServerContext
    ) -> list[ClientId]:
        _check_buffer(self.buffer or 1, server.population)
        return _idle_clients(count, set(busy), sample, server)[::-1]

    def discount(
        self, delta: Weights, weight: float, staleness: int, start: Weights, server: ServerContext
    ) -> None:
        scale = (1 + staleness) ** -self.exponent
        _discount(delta, weight, scale, server.layout, start, server.weights)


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

    def goal(self, size: int) -> int:
        return self.buffer or _usual_buffer(size)

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        _check_buffer(self.goal(cohort), len(clients))
        self.clock.check_clients(clients)

    def lineup(self, size: int, sample: Sample, server: ServerContext) -> Cohort:
        _check_buffer(goal := self.goal(size), server.population)
        now, newest = self.clock.read(server), server.round - 1
        running = sorted(_RunningClient(*turn) for turn in server.state.get("running", ()))
        running = [turn for turn in running if turn.client in server.clients]
        # The last to arrive is replaced in the next round, by a client with the next weights.
        busy = {turn.client for turn in running}
        waiting = _idle_clients(size - len(running) + goal - 1, busy, sample, server)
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


def _usual_buffer(cohort: int) -> int:
    return min(math.ceil(cohort / 2), 10)


def _check_buffer(buffer: int, population: int) -> None:
    if buffer > population:
        raise InvalidInput(
            f"FedBuff's buffer is {buffer}, but there are only {population} clients, "
            "and each sends one update to a round. Lower buffer."
        )


def _idle_clients(
    count: int, busy: set[ClientId], sample: Sample, server: ServerContext
) -> list[ClientId]:
    """Up to `count` of the sampler's clients that are not training, with the first to go last."""
    generator = numpy_generator(server.seed, "refill", server.round)
    idle: list[ClientId] = []
    # The sampler does not know who is busy. If its usual draw falls short, a wider one cannot.
    for attempt, wanted in enumerate((count, count + len(busy))):
        if len(idle) < count:
            drawn = sample(min(wanted, server.population), attempt)
            idle += [drawn[i] for i in generator.permutation(len(drawn)) if drawn[i] not in busy]
            busy.update(idle)
    return idle[: max(count, 0)][::-1]
