"""Running a job whose task trains clients in groups: from the groups to checked updates and their
sum.

Who trains together changes the rounding, so a block is grouped again without any client that is not
accepted. The weights then depend on the accepted clients alone, which is what the log records and a
replay needs. If no stage needs single updates, they are never formed: a bound on each one's norm is
checked, and their sum is one matrix product.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct, structs
from torch import nn

from fedcore.clients import ClientData, ClientId
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.groups import (
    BlockPart,
    GroupTrainer,
    ProximalStage,
    TrainedGroup,
    one_by_one,
    stage_against_groups,
)
from fedcore.ports.jobs import IN_GROUP, Job, Outcome, Result
from fedcore.ports.stage import Capability, Total, Update, capabilities_of
from fedcore.ports.task import together_of
from fedcore.weights import Weights
from fedcore.work import dynamic, reporting
from fedcore.work.block_tasks import grouping_of
from fedcore.work.call import seed_of
from fedcore.work.client import ClientRunner, Observer, Prepared
from fedcore.work.failures import failure
from fedcore.work.sums import Block

_MOST_NORM = 1e18
"""Below it an update passes `check_finite`. Any other is made, and judged, alone."""
_SAMPLE = 64

Turn = Callable[[Block, Job, int, Prepared | None], Outcome]
"""Takes one client of the job through its turn, and adds it to the block."""


def block_size_for(
    setup: WorkerConfig,
    roster: Sequence[ClientId],
    cohort: int,
    config: Callable[[int], Mapping[str, Any]],
) -> int | None:
    """What suits the task's groups, if it has any. No data is loaded for this."""
    if together_of(setup.task) > 1:
        return together_of(setup.task)
    if (trainer := grouping_of(setup.task)) is None or _obstacle_to_groups(setup, setup.model):
        return None
    held, stride = setup.clients, len(roster) // _SAMPLE + 1
    sample = [held[name] for name in roster[::stride]] if isinstance(held, dict) else []
    return trainer.block_size(setup.model, sample, cohort, config(1))


def _obstacle_to_groups(setup: WorkerConfig, model: nn.Module) -> str:
    if stage := stage_against_groups(setup.terms.stages):
        return f"{type(stage).__name__} acts on each client's training"
    if setup.client_timeout is not None:
        return "client_timeout times each client"
    return "the model has extra state" if dynamic.with_extra_state(model) else ""


class GroupRunner:
    """The part of a `Runner` that performs training jobs in groups."""

    def __init__(
        self,
        trainer: GroupTrainer,
        setup: WorkerConfig,
        client: ClientRunner,
        observer: Observer,
        worker: int,
    ) -> None:
        self._terms = terms = setup.terms
        self._trainer, self._client, self._observer = trainer, client, observer
        self._worker = worker
        self._device = torch.device(setup.device)
        self._obstacle = _obstacle_to_groups(setup, client.model)
        self._proximal = sum(s.mu for s in terms.stages if isinstance(s, ProximalStage))
        others = capabilities_of(*(s for s in terms.stages if not isinstance(s, ProximalStage)))
        single = others & (Capability.SENDS | Capability.RECEIVES | Capability.ADDS_EXTRAS)
        self._sums = terms.client_metrics and not (single or terms.collect or terms.measure_bytes)
        self._deltas = terms.layout.deltas()
        self._travelling = terms.layout.having("parameter", "buffer", "counter")
        self._size = sum(spec.nbytes for spec in self._travelling.values())

    def perform(self, job: Job, into: Weights | None, turn: Turn) -> Result:
        lost = {n: a.excused() for n, a in enumerate(job.assignments) if a.excuse is not None}
        data: dict[int, ClientData] = {}
        for position, assignment in enumerate(job.assignments):
            if position not in lost and not self._obstacle:
                self._observer.began(position)
                try:
                    data[position] = self._client.data(assignment.client, job.broadcast)
                except (Exception, SystemExit) as error:
                    lost[position] = failure(assignment.client, error)
        apart: set[int] = set()
        while True:
            attempt = _Attempt(job, data, Block(self._terms, into), into)
            self._attempt(attempt, lost, apart, turn)
            failed = {n: each for n, each in attempt.considered.items() if each.status != "done"}
            if failed:
                lost, apart = lost | failed, set()
            elif attempt.suspects:
                apart |= attempt.suspects
            else:
                # A method tells of the clients' row counts.
                methods = attempt.methods if self._terms.client_metrics else {}
                return _in_order(attempt.block.result(), job, methods)

    def _attempt(
        self, attempt: "_Attempt", lost: Mapping[int, Outcome], apart: set[int], turn: Turn
    ) -> None:
        job, block = attempt.job, attempt.block
        positions = [n for n in range(len(job.assignments)) if n not in lost and n not in apart]
        alone = dict.fromkeys(apart, True)
        started = time.time()
        for part in self._parts(attempt, positions) if positions else ():
            members = [positions[place] for place in part.places]
            attempt.methods[min(members)] = part.method
            if (group := part.group) is None:
                alone |= dict.fromkeys(members, part.considered)
            elif not self._sums:
                for number, position in enumerate(members):
                    trained = group.results[number], partial(group.trained, number)
                    prepared = Prepared(attempt.data[position], trained)
                    attempt.considered[position] = turn(block, job, position, prepared)
            elif not self._summed(attempt, group, members, started):
                alone |= dict.fromkeys(attempt.suspects, True)
            started = time.time()
        for position in sorted(alone):
            data = attempt.data.get(position)
            outcome = turn(block, job, position, None if data is None else Prepared(data))
            if alone[position]:
                attempt.considered[position] = outcome
        for outcome in lost.values():
            block.add(outcome)

    def _parts(self, attempt: "_Attempt", positions: list[int]) -> Iterator[BlockPart]:
        broadcast, names = attempt.job.broadcast, [each.client for each in attempt.job.assignments]
        obstacle = self._obstacle
        if dynamic.PLACE in broadcast.announced:
            obstacle = "the model has dynamic state"
        if attempt.job.assignments[0].alone:
            obstacle = "their group has twice ended its worker"
        if obstacle:
            yield one_by_one(range(len(positions)), obstacle)
            return
        self._observer.began(IN_GROUP)
        waiting = set(range(len(positions)))
        try:
            for part in self._trainer.train_block(
                self._client.fresh_model(),
                {name: broadcast.weights[name] for name in self._travelling},
                [attempt.data[n] for n in positions],
                [seed_of(self._terms, "train", broadcast.round, names[n]) for n in positions],
                broadcast.config,
                self._proximal,
            ):
                waiting -= set(part.places)
                yield part
                self._observer.began(IN_GROUP)
        except Exception as error:  # Alone, the client that is to blame fails, and no other.
            yield one_by_one(sorted(waiting), f"a group raised {error!r:.200}", considered=True)

    def _summed(
        self, attempt: "_Attempt", group: TrainedGroup, members: list[int], started: float
    ) -> bool:
        """Add the group's sum, unless one of its updates is in doubt."""
        norms, counts = group.norms(), [result.examples or 0 for result in group.results]
        suspects = {
            position
            for position, norm, count in zip(members, norms, counts, strict=True)
            if not (norm < _MOST_NORM and count <= self._terms.max_examples)
        }
        if suspects:
            attempt.suspects |= suspects
            return False
        free = attempt.into if attempt.block.empty and self._device.type == "cpu" else None
        delta = {
            name: free[name] if free else spec.zeros(self._device)
            for name, spec in self._deltas.items()
        }
        counters = group.total(delta)
        seconds = (time.time() - started) / len(members)
        outcomes = [
            Outcome(
                client=attempt.job.assignments[position].client,
                metrics={"train": reporting.metrics_of(group.results[number])},
                examples={"train": counts[number]},
                size=self._size,
                testable=attempt.data[position].val is not None
                or attempt.data[position].test is not None,
                unchanged=not norms[number],
                started=started + number * seconds,
                seconds=seconds,
                worker=self._worker,
            )
            for number, position in enumerate(members)
        ]
        clients = tuple(each.client for each in outcomes if each.client is not None)
        total = Total(delta=delta, weight=sum(counts), clients=clients, counters=counters)
        attempt.block.add_total(outcomes, total)
        return True


class _Attempt(Struct):
    """One attempt at a job. Clients are numbered by their positions in the job."""

    job: Job
    data: dict[int, ClientData]
    block: Block
    into: Weights | None
    considered: dict[int, Outcome] = {}
    """The outcomes of clients whose presence affected who trained together."""
    suspects: set[int] = set()
    """Clients whose updates may be bad, and are to be trained and checked alone."""
    methods: dict[int, str] = {}


def _in_order(result: Result, job: Job, methods: Mapping[int, str]) -> Result:
    position = {each.client: n for n, each in enumerate(job.assignments)}

    def place(each: Outcome | Update) -> int:
        return position[each.client]

    outcomes, total = sorted(result.outcomes, key=place), result.total
    for n, method in methods.items():
        outcomes[n] = structs.replace(outcomes[n], method=method)
    if total is not None:
        total = structs.replace(
            total, clients=tuple(sorted(total.clients, key=position.__getitem__))
        )
    updates = tuple(sorted(result.updates, key=place))
    return Result(outcomes=tuple(outcomes), total=total, updates=updates)
