"""One round, from choosing its cohort to testing its weights. It leaves committing to the loop."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence

from fedcore import rules
from fedcore.clients import ClientId
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.dispatch import Batch, Dispatch, Share
from fedcore.engine.recipe import Recipe
from fedcore.engine.scoreboard import Scoreboard
from fedcore.errors import AllClientsFailed, RoundAborted, RunFailed
from fedcore.events import RoundStarted
from fedcore.ports.jobs import Assignment, Broadcast, Outcome
from fedcore.ports.policy import Settings
from fedcore.ports.stage import Total, Update
from fedcore.stores.client_states import ClientStates
from fedcore.stores.log import Log
from fedcore.work.sums import Sum


class Stopwatch:
    def __init__(self) -> None:
        self.phases: dict[str, float] = {}
        self._mark = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards this phase."""
        self._mark, before = time.perf_counter(), self._mark
        self.phases[phase] = self.phases.get(phase, 0.0) + self._mark - before


class Round:
    def __init__(
        self,
        number: int,
        settings: Settings,
        recipe: Recipe,
        algorithm: Algorithm,
        dispatch: Dispatch,
        states: ClientStates,
        log: Log,
        *,
        early: bool,
    ) -> None:
        """An `early` round is prepared before the last one is committed, and logs nothing yet."""
        self.board = Scoreboard(number, log, recipe.merge)
        self.skipped: str | None = None
        self.number = number
        self._settings = settings
        self._recipe = recipe
        self._algorithm = algorithm
        self._dispatch = dispatch
        self._states = states
        self._log = log
        self._early = early
        self._cohort = 0
        self._training: Batch | None = None
        self._memories: dict[ClientId | None, bytes] = {}
        self._testable: list[ClientId] = []

    def prepare(self) -> None:
        """Choose the cohort and set it training."""
        recipe, algorithm = self._recipe, self._algorithm
        algorithm.begin(self.number, self._ask)
        lineup = algorithm.lineup(self._settings.cohort + recipe.over_select)
        self._cohort = len(lineup.clients)
        if not self._early:
            self._log.append(RoundStarted(self._cohort, round=self.number))
        starts = {age: algorithm.starting_point(age) for age in {0, *lineup.staleness.values()}}
        algorithm.retain(lineup.retain)
        announced = algorithm.announce()
        try:
            notes = algorithm.brief(lineup.clients)
        except RoundAborted as reason:
            self.skipped = str(reason)
            return
        config = self._settings.config
        broadcasts = {
            age: Broadcast(
                round=self.number,
                weights=weights,
                staleness=age,
                announced=announced,
                config=config,
            )
            for age, weights in starts.items()
        }
        shares: list[Share] = []
        for age, run in itertools.groupby(notes, lambda each: lineup.staleness.get(each, 0)):
            shares += self._shares(broadcasts[age], list(run), recipe.block_size)

        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            state = self._states.get(client, self.number - 1)
            return Assignment(client, state, self._memories.get(client), notes[client])

        goal = self._settings.cohort if recipe.over_select else None
        racing = recipe.plan.real_time
        self._training = self._dispatch.start("train", shares, assign, racing=racing, goal=goal)

    def train(self, watch: rules.FailureWatch, stopwatch: Stopwatch) -> None:
        """Gather the updates, and move the weights by them."""
        algorithm, plan = self._algorithm, self._recipe.plan
        if self._early:
            self._log.append(RoundStarted(self._cohort, round=self.number))
        if self._training is not None:
            total, updates = self._gather(self._training)
            self._training = None  # It holds the old weights.
            stopwatch.lap("train")
            if watch.is_broken(
                self._cohort, self.board.failed, last_round=self.number == plan.rounds
            ):
                raise AllClientsFailed(
                    f"Every client failed in round {self.number}. {self.board.first_error}"
                )
            try:
                if (count := len(total.clients) if total else 0) < plan.quorum:
                    raise RoundAborted(
                        f"{count} updates counted, below the quorum of {plan.quorum}"
                    )
                algorithm.advance(total, updates, self._settings.server_lr)
            except RoundAborted as reason:
                self.skipped = str(reason)
        self._states.settle(self.number, counts=self.skipped is None)
        algorithm.publish()
        for name, value in algorithm.metrics.items():
            self.board.record("train", name, value)

    def start_test(self) -> Batch:
        def assign(client: ClientId | None) -> Assignment:
            state = None if client is None else self._states.get(client, self.number)
            return Assignment(client, state)

        recipe, weights = self._recipe, self._algorithm.published
        shares: list[Share] = []
        if self.number % recipe.test_every == 0:
            broadcast = Broadcast(round=self.number, weights=weights, config=self._settings.config)
            shares = [] if recipe.setup.test_data is None else [(broadcast, [None])]
            clients = self._testable if recipe.test_clients is None else recipe.test_clients
            shares += self._shares(broadcast, clients)
        return self._dispatch.start("test", shares, assign)

    def finish_test(self, batch: Batch) -> None:
        for result in self._dispatch.results(batch):
            for outcome in result.outcomes:
                if outcome.status == "done":
                    self.board.measured(outcome)
                elif outcome.client is None:
                    raise RunFailed(
                        f"The central test failed in round {self.number}: {outcome.problem}"
                    )
                else:
                    self.board.failure(outcome, "test")

    def _gather(self, batch: Batch) -> tuple[Total | None, list[Update]]:
        total, updates = Sum(), list[Update]()
        for result in self._dispatch.results(batch, self._recipe.round_deadline):
            if result.total is not None:
                total.add(result.total, own=self._dispatch.keep_delta() if total.empty else None)
            updates += result.updates
            for outcome in result.outcomes:
                self._trained(outcome)
        return total.total(), updates

    def _trained(self, outcome: Outcome) -> None:
        self.board.trained(outcome)
        if outcome.status == "done" and outcome.client is not None:
            if outcome.state is not None:
                self._states.put(outcome.client, self.number, outcome.state)
            if outcome.memory is not None:
                self._memories[outcome.client] = outcome.memory
            if outcome.testable:
                self._testable.append(outcome.client)

    def _ask(self, place: int, messages: Mapping[ClientId, bytes]) -> dict[ClientId, bytes]:
        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            return Assignment(client, None, self._memories.get(client), {place: messages[client]})

        replies = {}
        shares = self._shares(Broadcast(round=self.number, weights={}), list(messages))
        for result in self._dispatch.results(self._dispatch.start("ask", shares, assign)):
            for outcome in result.outcomes:
                if outcome.status != "done" or outcome.client is None:
                    self.board.failure(outcome, "train")
                    continue
                replies[outcome.client] = outcome.reply
                if outcome.memory is not None:
                    self._memories[outcome.client] = outcome.memory
        return replies

    def _shares(
        self, broadcast: Broadcast, clients: Sequence[ClientId], size: int | None = None
    ) -> list[Share]:
        count = size and math.ceil(len(clients) / size)
        if self._recipe.plan.real_time:  # A straggler must not take the rest of its block with it.
            count = len(clients)
        return [(broadcast, block) for block in rules.blocks(clients, count)]
