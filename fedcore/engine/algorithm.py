"""The server's half of the plan: the global weights, the stages' states, and their hooks."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any, cast

import torch

from fedcore import seeds
from fedcore.clients import ClientId, Roster
from fedcore.engine.run_config import RunConfig
from fedcore.errors import InvalidInput, InvalidUpdate, RoundAborted
from fedcore.events import Event
from fedcore.ports.extras import extras_in_round
from fedcore.ports.plan import ArrivalScheduler, Cohort, CohortScheduler
from fedcore.ports.policy import SampleRequest
from fedcore.ports.stage import (
    Capability,
    InteractiveStage,
    ServerContext,
    Total,
    Update,
    capabilities_of,
)
from fedcore.ports.store import EventStore
from fedcore.samplers import Uniform
from fedcore.stores.saved_states import Snapshot
from fedcore.weights import Layout, Weights
from fedcore.weights.mapped import in_pieces
from fedcore.weights.modules import weights_of
from fedcore.work import dynamic
from fedcore.work.validation import check_specs

Ask = Callable[[int, Mapping[ClientId, bytes]], dict[ClientId, bytes]]

PACING, AGGREGATOR = -1, -2
"""These two keep state as a stage does, at places that no stage has."""


class Algorithm:
    """Runs the stages' server hooks. Each round makes new tensors for the weights rather than
    change them in place, so callers may keep a reference."""

    def __init__(
        self,
        run_config: RunConfig,
        store: EventStore,
        record: Callable[[Event], None],
        warn: Callable[[str, str], None],
        round: int,
        roster: Roster,
        snapshot: Snapshot,
    ) -> None:
        self._run_config = run_config
        self._store = store
        self._record = record
        self._warn = warn
        self._stages = list(enumerate(run_config.plan.stages))
        self._briefing = [
            (place, cast(InteractiveStage, stage))
            for place, stage in self._stages
            if Capability.BRIEFS in capabilities_of(stage)
        ]
        self._layout = run_config.setup.terms.layout
        # A stage or an aggregator might hand back, as the delta, a tensor that it goes on using.
        self._owns_delta = not (self._stages or run_config.plan.strategy.aggregator)
        self._round, self._roster = round, roster
        self._ask: Ask = lambda place, messages: {}
        saved = snapshot.server
        self._states: dict[int, dict[str, Any]] = saved.get("states", {})
        self._at_start: dict[int, dict[str, Any]] = {}
        self._generators: dict[int, torch.Generator] = {}
        self._announced: dict[int, Weights] = {}
        self.dynamic = dynamic.part_of(snapshot.weights, self._layout)
        shared = {name: t for name, t in snapshot.weights.items() if name not in self.dynamic}
        own = saved.get("weights", {})
        self.published = self._whole(own | shared)
        """The weights to test, with the starting values of local tensors."""
        self.weights = self._whole(self.published | own)
        self._older = {at: self._whole(older) for at, older in saved.get("older", {}).items()}
        self.metrics: dict[str, float] = {}
        for place, stage in self._stages:
            stage.start(self._server(place))

    def begin(self, round: int, roster: Roster, ask: Ask) -> None:
        self._roster = roster
        self._round, self._ask, self.metrics, self._generators = round, ask, {}, {}
        held = {place: state for place, state in self._states.items() if place != PACING}
        self._at_start = copy.deepcopy(held) if any(held.values()) else {}

    def abort(self) -> None:
        """Put the stages' states back as the round found them. The scheduler's clock goes on."""
        self._states = {**self._at_start, PACING: self._states.get(PACING, {})}

    def choose_cohort(self, size: int, retired: Sequence[ClientId]) -> Cohort:
        sample = partial(self._sample, self._roster.changed((), retired))
        pacing = cast(CohortScheduler | None, self._run_config.plan.strategy.pacing)
        if pacing is None:
            return Cohort(sample(size, 0))
        return pacing.lineup(size, sample, self._server(PACING))

    def idle_clients(self, count: int, busy: Set[ClientId]) -> Sequence[ClientId]:
        pacing = cast(ArrivalScheduler, self._run_config.plan.strategy.pacing)
        sample = partial(self._sample, self._roster)
        return pacing.idle_clients(count, busy, sample, self._server(PACING))

    def discount(self, part: Total | Update, staleness: int, start: Weights) -> None:
        """Scale down a stale update that arrived in real time. Its worker could not, since it did
        not know how stale the update would be."""
        if staleness and part.delta:
            pacing = cast(ArrivalScheduler, self._run_config.plan.strategy.pacing)
            weight = part.weight if isinstance(part, Total) else 1
            pacing.discount(part.delta, weight, staleness, start, self._server(PACING))

    def starting_point(self, staleness: int) -> Weights:
        return self._older[self._round - 1 - staleness] if staleness else self.weights

    def retain(self, rounds: frozenset[int]) -> None:
        """Keep the weights of these rounds, which stale clients start from, and drop the others."""
        known = {**self._older, self._round - 1: self.weights}
        self._older = {round: weights for round, weights in known.items() if round in rounds}

    def announce(self) -> dict[int, Weights]:
        found = {place: stage.announce(self._server(place)) for place, stage in self._stages}
        self._announced = {place: tensors for place, tensors in found.items() if tensors}
        return self._announced

    def brief(self, cohort: Sequence[ClientId]) -> dict[ClientId, dict[int, bytes]]:
        """The clients that every stage admits, with their notes."""
        notes: dict[ClientId, dict[int, bytes]] = {client: {} for client in cohort}
        for place, stage in self._briefing:
            if (written := stage.brief(list(notes), self._server(place))) is not None:
                notes = {c: {**own, place: written[c]} for c, own in notes.items() if c in written}
        return notes

    def advance(self, total: Total | None, updates: Sequence[Update], server_lr: float) -> None:
        """Move the weights by the round's updates, or raise `RoundAborted`."""
        if total is None:
            zeros = {name: spec.zeros() for name, spec in self._layout.deltas().items()}
            extras = extras_in_round(self._run_config.plan.stages, self._layout, self._announced)
            blank = {name: spec.zeros() for name, spec in extras.items()}
            total = Total(delta=zeros, weight=0, clients=(), extras=blank)
        for place, stage in reversed(self._stages):
            total = stage.combine(total, self._server(place))
        divisor = None
        if (aggregator := self._run_config.plan.strategy.aggregator) is not None and updates:
            delta = aggregator.aggregate(updates, self._server(AGGREGATOR))
        elif total.weight > 0 and self._owns_delta:  # Each tensor then passes the cache once.
            delta, divisor = total.delta, total.weight
        elif total.weight > 0:
            delta = {name: tensor.div_(total.weight) for name, tensor in total.delta.items()}
        else:
            raise RoundAborted("no update had any weight")
        for place, stage in self._stages:
            delta = stage.step(delta, total, self._server(place))
        self.weights = {**self.weights, **total.counters, **self._moved(delta, server_lr, divisor)}

    def publish(self) -> None:
        self._at_start, self._announced = {}, {}
        self.published = self.weights
        for place, stage in self._stages:
            self.published = stage.publish(self.published, self._server(place))

    def snapshot(self) -> Snapshot:
        shared = self._layout.shared(self.published)
        server = {
            "states": {place: state for place, state in self._states.items() if state},
            "older": self._older,
            "weights": {n: t for n, t in self.weights.items() if shared.get(n) is not t},
        }
        return Snapshot(
            shared | self.dynamic, {key: value for key, value in server.items() if value}
        )

    def close(self) -> None:
        """Drop every tensor now, rather than when the garbage collector next looks for cycles."""
        self.weights, self.published, self._older, self._states = {}, {}, {}, {}
        self._at_start, self.dynamic, self._announced = {}, {}, {}
        self._ask, self._record = lambda place, messages: {}, lambda event: None

    def _whole(self, saved: Weights) -> Weights:
        """Fill in, from the model, any tensor that was not yet federated when these were saved."""
        if lacking := {n: spec for n, spec in self._layout.tensors.items() if n not in saved}:
            saved = saved | weights_of(self._run_config.setup.model, Layout(lacking))
        return {name: saved[name] for name in self._layout.tensors}

    def _moved(self, delta: Weights, server_lr: float, divisor: float | None) -> Weights:
        """With a `divisor`, `delta` is a sum that is still to be divided, and is used up."""
        try:
            check_specs(delta, self._layout.deltas())
        except InvalidUpdate as error:
            raise InvalidInput(
                f"The strategy made a delta that does not fit the model: {error}."
            ) from None
        moved = {}
        for name, spec in self._layout.averaged().items():
            rate = server_lr if spec.role == "parameter" else 1
            start = self.weights[name].to(delta[name].dtype)
            if divisor is None:
                moved[name] = torch.add(start, delta[name], alpha=rate).to(spec.torch_dtype)
            else:
                for old, change in in_pieces(start, delta[name]):
                    torch.add(old, change.div_(divisor), alpha=rate, out=change)
                moved[name] = delta[name].to(spec.torch_dtype)
            if not _is_finite(moved[name]):
                raise RoundAborted(f"the step would have made tensor {name!r} non-finite")
        return moved

    def _sample(self, roster: Roster, count: int, draw: int) -> Sequence[ClientId]:
        seed = self._run_config.setup.terms.seed
        sampler = self._run_config.plan.sampler or Uniform()
        cohort = list(
            sampler.sample(
                SampleRequest(
                    clients=roster,
                    size=min(count, len(roster)),
                    round=self._round,
                    seed=seeds.derive(seed, "draw", draw) if draw else seed,
                    store=self._store,
                )
            )
        )
        if len(set(cohort)) < len(cohort):
            raise InvalidInput(f"{type(sampler).__name__} chose a client twice. It must not.")
        return cohort

    def _server(self, place: int) -> ServerContext:
        plan, seed = self._run_config.plan, self._run_config.setup.terms.seed
        if place not in self._generators:
            self._generators[place] = seeds.torch_generator(seed, "server", self._round, place)
        own = plan.stages[place] if place >= 0 else None
        return ServerContext(
            round=self._round,
            seed=seed,
            layout=self._layout,
            weights=self.weights,
            population=len(self._roster),
            extras=extras_in_round(plan.stages, self._layout, self._announced, but=own),
            store=self._store,
            state=self._states.setdefault(place, {}),
            log=lambda name, value: self.metrics.update({name: float(value)}),
            record=self._record,
            ask=lambda messages: self._ask(place, messages),
            generator=self._generators[place],
            clients=self._roster,
            warn=self._warn,
        )


def _is_finite(tensor: torch.Tensor) -> bool:
    """A finite sum proves it cheaply. One that is not may have overflowed, so check each value."""
    wide = tensor.float() if tensor.dtype.itemsize == 1 else tensor
    return math.isfinite(abs(wide.sum().item())) or bool(wide.isfinite().all())
