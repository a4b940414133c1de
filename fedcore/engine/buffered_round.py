"""A round of FedBuff in real time: it takes the first updates to arrive, and other turns go on.

On a simulated clock FedBuff needs only the ordinary `Round`. A `CohortScheduler` says who trains
and from which older weights, and a client is trained only when its update is due. So nothing is
under way at a commit, and resuming needs only those older weights. In real time, turns do span
commits. A crash loses those turns, and the log says how stale each counted update was.
"""

from collections.abc import Sequence
from typing import cast

from msgspec import structs

from fedcore.clients import ClientId
from fedcore.engine.job_scheduler import REMOVED, STALE, UNFINISHED
from fedcore.engine.round import OpenTurn, Round
from fedcore.ports.jobs import Assignment, Outcome, Result
from fedcore.ports.plan import ArrivalScheduler
from fedcore.ports.stage import Total, Update
from fedcore.work.sums import Sum


class BufferedRound(Round):
    """A client that has answered waits for the commit. So it sends at most one update to a round,
    and starts at most one turn with each round's weights and seed."""

    def drop_turns(self) -> None:
        self._parts.scheduler.abandon()
        for client in self._parts.turns:
            self._parts.health.trained(
                Outcome(client=client, status="rejected", problem=UNFINISHED)
            )
        self._parts.turns.clear()

    def _start_training(self) -> None:
        self._pacing = cast(ArrivalScheduler, self._run_config.plan.strategy.pacing)
        self._answered: set[ClientId] = set()
        self._started(self._settings.cohort)
        announced = self._algorithm.announce() | self._dynamic_state()
        self._start = self._broadcast(self._algorithm.weights, (), announced)
        self._start_turns(self.record.starts if self.record else self._replacements())

    def _gather(self) -> tuple[Total | None, list[Update]]:
        total, updates, ages = Sum(), list[Update](), list[int]()
        turns, size = self._parts.turns, self._settings.cohort
        order = list(self.record.accepted) if self.record else None
        goal = self._pacing.goal(size) if order is None else len(order)
        while turns and len(ages) < goal and order != []:
            waited = list(turns) if order is None else [order.pop(0)]
            place, result = self._parts.scheduler.first([turns[client].group for client in waited])
            turn = turns.pop(client := waited[place])
            self._answered.add(client)
            result = self._rejected_if_outdated(result, age := self.number - turn.broadcast.round)
            for part in filter(None, (result.total, *result.updates)):
                self._algorithm.discount(part, age, turn.broadcast.weights)
            if result.total is not None:
                total.add(result.total)
                ages.append(age)
            updates += result.updates
            self._trained(result.outcomes[0], age)
            if order is None and len(ages) < goal and len(self._answered) - len(ages) < size:
                self._start_turns(self._replacements())
        self.cohort = len(self._answered)
        if ages:
            self._algorithm.metrics["staleness"] = sum(ages) / len(ages)
        return total.total(), updates

    def _rejected_if_outdated(self, result: Result, age: int) -> Result:
        (outcome,), limit = result.outcomes, self._pacing.max_staleness
        removed = outcome.client not in self._setup.roster
        if outcome.status != "done" or not (removed or (limit is not None and age > limit)):
            return result
        why = REMOVED if removed else STALE
        return Result(outcomes=(Outcome(client=outcome.client, status="rejected", problem=why),))

    def _replacements(self) -> Sequence[ClientId]:
        turns = self._parts.turns
        count = self._settings.cohort - sum(client in self._setup.roster for client in turns)
        return self._algorithm.idle_clients(count, {*turns, *self._answered, *self._parts.without})

    def _start_turns(self, clients: Sequence[ClientId]) -> None:
        for client in clients:
            broadcast = self._start
            if data := self._setup.data_of([client]):
                broadcast = structs.replace(broadcast, clients=data)
            assignment = Assignment(client, self._parts.states.get(client, self.number - 1))
            group = self._parts.scheduler.start_one(broadcast, assignment)
            self._parts.turns[client] = OpenTurn(broadcast, group)
