"""One round, from choosing its cohort to testing its weights. It leaves committing to the loop."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence

from fedcore.clients import ClientId
from fedcore.engine import scheduling
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobGroup, JobScheduler, JobSpec
from fedcore.engine.round_metrics import RoundMetrics
from fedcore.engine.run_config import RunConfig
from fedcore.errors import AllClientsFailed, RoundAborted, RunFailed
from fedcore.events import RoundStarted
from fedcore.ports.jobs import Assignment, Broadcast, Outcome, blocks
from fedcore.ports.policy import Settings
from fedcore.ports.stage import Total, Update
from fedcore.stores.client_states import ClientStates
from fedcore.stores.log import EventLog
from fedcore.weights import Weights
from fedcore.work import dynamic
from fedcore.work.dynamic import DynamicMean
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
        run_config: RunConfig,
        algorithm: Algorithm,
        scheduler: JobScheduler,
        states: ClientStates,
        log: EventLog,
        health: RunHealth,
        *,
        early: bool,
    ) -> None:
        """An `early` round is prepared before the last one is committed, and logs nothing yet."""
        self.metrics_log = RoundMetrics(number, log, run_config.merge)
        self.skipped: str | None = None
        self.number = number
        self._settings = settings
        self._run_config = run_config
        self._algorithm = algorithm
        self._scheduler = scheduler
        self._states = states
        self._log = log
        self._health = health
        self._early = early
        self._dynamic = DynamicMean(run_config.setup.model)
        self.cohort = 0
        self._training: JobGroup | None = None
        self._memories: dict[ClientId | None, bytes] = {}
        self.testable: list[ClientId] = []

    def prepare(self) -> None:
        """Choose the cohort and set it training."""
        run_config, algorithm = self._run_config, self._algorithm
        algorithm.begin(self.number, self._ask)
        chosen = algorithm.choose_cohort(self._settings.cohort + run_config.settings.over_select)
        self.cohort = len(chosen.clients)
        if not self._early:
            self._log.append(RoundStarted(self.cohort, round=self.number))
        starts = {age: algorithm.starting_point(age) for age in {0, *chosen.staleness.values()}}
        algorithm.retain(chosen.retain)
        try:
            announced = algorithm.announce() | self._dynamic_state()
            notes = algorithm.brief(chosen.clients)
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
        specs: list[JobSpec] = []
        for age, run in itertools.groupby(notes, lambda each: chosen.staleness.get(each, 0)):
            specs += self._specs(broadcasts[age], list(run), run_config.settings.block_size)

        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            state = self._states.get(client, self.number - 1)
            return Assignment(client, state, self._memories.get(client), notes[client])

        goal = self._settings.cohort if run_config.settings.over_select else None
        racing = run_config.plan.real_time
        self._training = self._scheduler.start("train", specs, assign, racing=racing, goal=goal)

    def train(self, detector: scheduling.FailureDetector, stopwatch: Stopwatch) -> None:
        """Gather the updates, and move the weights by them."""
        algorithm, plan = self._algorithm, self._run_config.plan
        if self._early:
            self._log.append(RoundStarted(self.cohort, round=self.number))
        if self._training is not None:
            total, updates = self._gather(self._training)
            self._training = None  # It holds the old weights.
            stopwatch.lap("train")
            if detector.is_broken(
                self.cohort, self.metrics_log.failed, last_round=self.number == plan.rounds
            ):
                raise AllClientsFailed(
                    f"Every client failed in round {self.number}. {self.metrics_log.first_error}"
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
        if self.skipped is None:
            self._merge_dynamic_state()
            algorithm.publish()
        else:
            algorithm.abort()
        for name, value in algorithm.metrics.items():
            self.metrics_log.record("train", name, value)

    def start_test(self, *, due: bool) -> JobGroup:
        def assign(client: ClientId | None) -> Assignment:
            state = None if client is None else self._states.get(client, self.number)
            return Assignment(client, state)

        run_config, weights = self._run_config, self._algorithm.published
        specs: list[JobSpec] = []
        if due:
            broadcast = Broadcast(
                round=self.number,
                weights=weights,
                announced=self._dynamic_state(),
                config=self._settings.config,
            )
            specs = [] if run_config.setup.test_data is None else [(broadcast, [None])]
            clients = self.testable if run_config.test_clients is None else run_config.test_clients
            specs += self._specs(broadcast, clients)
        return self._scheduler.start("test", specs, assign)

    def finish_test(self, group: JobGroup) -> None:
        for result in self._scheduler.results(group):
            for outcome in result.outcomes:
                if outcome.client is not None or outcome.status == "done":
                    self._health.heard(outcome)
                if outcome.status == "done":
                    self.metrics_log.measured(outcome)
                elif outcome.client is None:
                    raise RunFailed(
                        f"The central test failed in round {self.number}: {outcome.problem}"
                    )
                else:
                    self.metrics_log.failure(outcome, "test")

    def _dynamic_state(self) -> dict[int, Weights]:
        return {dynamic.PLACE: self._algorithm.dynamic} if self._algorithm.dynamic else {}

    def _merge_dynamic_state(self) -> None:
        algorithm, layout = self._algorithm, self._run_config.setup.terms.layout
        algorithm.dynamic, disputed = self._dynamic.result(algorithm.dynamic, layout)
        if disputed:
            self._health.warn(
                "state-not-federated",
                f"The clients' values of the model's {disputed[0]!r:.200} cannot be averaged: they "
                "differ in shape or kind, or only some clients changed it. It keeps its old value. "
                "Give it one shape and finite values before federating, or use Context.state.",
                "disputed",
            )

    def _gather(self, group: JobGroup) -> tuple[Total | None, list[Update]]:
        total, updates = Sum(), list[Update]()
        for result in self._scheduler.results(group, self._run_config.settings.round_deadline):
            if result.total is not None:
                total.add(result.total, own=self._scheduler.keep_delta() if total.empty else None)
            updates += result.updates
            for outcome in result.outcomes:
                self._trained(outcome)
        return total.total(), updates

    def _trained(self, outcome: Outcome) -> None:
        self.metrics_log.trained(outcome)
        self._health.trained(outcome)
        if outcome.status == "done" and outcome.client is not None:
            if self._run_config.setup.terms.dynamic_state and outcome.examples.get("train"):
                self._dynamic.add(outcome.dynamic, outcome.examples["train"])
            if outcome.state is not None:
                self._states.put(outcome.client, self.number, outcome.state)
            if outcome.memory is not None:
                self._memories[outcome.client] = outcome.memory
            if outcome.testable:
                self.testable.append(outcome.client)

    def _ask(self, place: int, messages: Mapping[ClientId, bytes]) -> dict[ClientId, bytes]:
        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            return Assignment(client, None, self._memories.get(client), {place: messages[client]})

        replies = {}
        specs = self._specs(Broadcast(round=self.number, weights={}), list(messages))
        for result in self._scheduler.results(self._scheduler.start("ask", specs, assign)):
            for outcome in result.outcomes:
                if outcome.status != "done" or outcome.client is None:
                    self.metrics_log.failure(outcome, "train")
                    self._health.heard(outcome)
                    continue
                replies[outcome.client] = outcome.reply
                if outcome.memory is not None:
                    self._memories[outcome.client] = outcome.memory
        return replies

    def _specs(
        self, broadcast: Broadcast, clients: Sequence[ClientId], size: int | None = None
    ) -> list[JobSpec]:
        count = size and math.ceil(len(clients) / size)
        if (
            self._run_config.plan.real_time
        ):  # A straggler must not take the rest of its block with it.
            count = len(clients)
        return [(broadcast, block) for block in blocks(clients, count)]
