"""One round, from choosing its cohort to testing its weights. It leaves committing to the loop."""

import itertools
import time
from collections.abc import Mapping, Sequence

from fedcore import rules
from fedcore.clients import ClientId
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.dispatch import Dispatch, Share
from fedcore.engine.recipe import Recipe
from fedcore.engine.scoreboard import Scoreboard
from fedcore.errors import AllClientsFailed, RoundAborted, RunFailed
from fedcore.events import RoundStarted
from fedcore.ports.jobs import Assignment, Broadcast, Outcome
from fedcore.ports.plan import Lineup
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
    ) -> None:
        self.board = Scoreboard(number, log, recipe.merge)
        self.stopwatch = Stopwatch()
        self.skipped: str | None = None
        self._number = number
        self._settings = settings
        self._recipe = recipe
        self._algorithm = algorithm
        self._dispatch = dispatch
        self._states = states
        self._log = log
        self._memories: dict[ClientId | None, bytes] = {}
        self._testable: list[ClientId] = []

    def play(self, watch: rules.FailureWatch) -> None:
        algorithm, quorum = self._algorithm, self._recipe.plan.quorum
        algorithm.begin(self._number, self._ask)
        lineup = algorithm.lineup(self._settings.cohort + self._recipe.over_select)
        self._log.append(RoundStarted(len(lineup.clients), round=self._number))
        try:
            total, updates = self._train(lineup)
            last = self._number == self._recipe.plan.rounds
            if watch.is_broken(len(lineup.clients), self.board.failed, last_round=last):
                raise AllClientsFailed(
                    f"Every client failed in round {self._number}. {self.board.first_error}"
                )
            if (count := len(total.clients) if total else 0) < quorum:
                raise RoundAborted(f"{count} updates counted, below the quorum of {quorum}")
            algorithm.advance(total, updates, self._settings.server_lr)
        except RoundAborted as reason:
            self.skipped = str(reason)
        self._states.settle(self._number, counts=self.skipped is None)
        algorithm.publish()
        for name, value in algorithm.metrics.items():
            self.board.record("train", name, value)
        self.stopwatch.lap("aggregate")
        if self._number % self._recipe.test_every == 0:
            self._test()
            self.stopwatch.lap("test")

    def _train(self, lineup: Lineup) -> tuple[Total | None, list[Update]]:
        recipe, algorithm = self._recipe, self._algorithm
        stalenesses = {0, *lineup.staleness.values()}
        starts = {staleness: algorithm.starting_point(staleness) for staleness in stalenesses}
        algorithm.retain(lineup.retain)
        announced = algorithm.announce()
        notes = algorithm.brief(lineup.clients)
        shares: list[Share] = []
        broadcasts: dict[int, Broadcast] = {}
        for staleness, run in itertools.groupby(notes, lambda each: lineup.staleness.get(each, 0)):
            broadcast = Broadcast(
                round=self._number,
                weights=starts[staleness],
                staleness=staleness,
                announced=announced,
                config=self._settings.config,
            )
            shares += self._shares(broadcasts.setdefault(staleness, broadcast), list(run))
        self.stopwatch.lap("sample")

        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            state = self._states.get(client, self._number - 1)
            return Assignment(client, state, self._memories.get(client), notes[client])

        total, updates = Sum(), list[Update]()
        goal = self._settings.cohort if recipe.over_select else None
        for result in self._dispatch.run(
            "train", shares, assign, goal=goal, deadline=recipe.round_deadline
        ):
            if result.total is not None:
                total.add(result.total)
            updates += result.updates
            for outcome in result.outcomes:
                self._trained(outcome)
        self.stopwatch.lap("train")
        return total.total(), updates

    def _trained(self, outcome: Outcome) -> None:
        self.board.trained(outcome)
        if outcome.status == "done" and outcome.client is not None:
            if outcome.state is not None:
                self._states.put(outcome.client, self._number, outcome.state)
            if outcome.memory is not None:
                self._memories[outcome.client] = outcome.memory
            if outcome.testable:
                self._testable.append(outcome.client)

    def _ask(self, place: int, messages: Mapping[ClientId, bytes]) -> dict[ClientId, bytes]:
        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            return Assignment(client, None, self._memories.get(client), {place: messages[client]})

        replies = {}
        shares = self._shares(Broadcast(round=self._number, weights={}), list(messages))
        for result in self._dispatch.run("ask", shares, assign):
            for outcome in result.outcomes:
                if outcome.status != "done" or outcome.client is None:
                    self.board.failure(outcome, "train")
                    continue
                replies[outcome.client] = outcome.reply
                if outcome.memory is not None:
                    self._memories[outcome.client] = outcome.memory
        return replies

    def _test(self) -> None:
        def assign(client: ClientId | None) -> Assignment:
            return Assignment(
                client, None if client is None else self._states.get(client, self._number)
            )

        recipe, weights = self._recipe, self._algorithm.published
        broadcast = Broadcast(round=self._number, weights=weights, config=self._settings.config)
        central: list[Share] = [] if recipe.setup.test_data is None else [(broadcast, [None])]
        clients = self._testable if recipe.test_clients is None else recipe.test_clients
        for result in self._dispatch.run(
            "test", central + self._shares(broadcast, clients), assign
        ):
            for outcome in result.outcomes:
                if outcome.status == "done":
                    self.board.measured(outcome)
                elif outcome.client is None:
                    raise RunFailed(
                        f"The central test failed in round {self._number}: {outcome.problem}"
                    )
                else:
                    self.board.failure(outcome, "test")

    def _shares(self, broadcast: Broadcast, clients: Sequence[ClientId]) -> list[Share]:
        # When timing decides, a straggler must not take the rest of its block with it.
        most = len(clients) if self._recipe.plan.real_time else None
        return [(broadcast, block) for block in rules.blocks(clients, most)]
