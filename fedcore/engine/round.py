"""One round, from choosing its cohort to testing its weights. It leaves committing to the loop."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.engine import round_tests, scheduling
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import EXCLUDED, JobGroup, JobScheduler, JobSpec
from fedcore.engine.recording import RoundRecord
from fedcore.engine.round_metrics import RoundMetrics
from fedcore.engine.run_config import RunConfig
from fedcore.engine.steering import RoundSetup
from fedcore.errors import AllClientsFailed, RoundAborted
from fedcore.events import RoundStarted
from fedcore.ports.jobs import Assignment, Broadcast, Outcome, blocks
from fedcore.ports.policy import Settings
from fedcore.ports.stage import Total, Update
from fedcore.stores.client_states import ClientStates
from fedcore.stores.log import EventLog
from fedcore.weights import Weights
from fedcore.weights.mapped import release_memory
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


class OpenTurn(Struct, frozen=True):
    broadcast: Broadcast
    group: JobGroup


class RunParts(Struct, frozen=True, kw_only=True):
    """What all rounds of one start share."""

    run_config: RunConfig
    algorithm: Algorithm
    scheduler: JobScheduler
    states: ClientStates
    log: EventLog
    health: RunHealth
    detector: scheduling.FailureDetector
    without: frozenset[ClientId]
    turns: dict[ClientId, OpenTurn]
    """The turns under way that outlast their round, as those of FedBuff in real time do."""


class Round:
    def __init__(
        self,
        number: int,
        setup: RoundSetup,
        settings: Settings,
        parts: RunParts,
        record: RoundRecord | None = None,
        *,
        early: bool = False,
    ) -> None:
        """With a `record`, it is a replay, in which those count that counted then. An `early` round
        is prepared before the last one is committed, and logs nothing yet."""
        self.metrics_log = RoundMetrics(number, parts.log, parts.run_config.merge)
        self.skipped: str | None = None
        self.number = number
        self.rounds = record.rounds if record else setup.rounds
        self.cohort = 0
        self.testable: list[ClientId] = []
        self._setup = setup
        self._settings = settings
        self._parts = parts
        self.record = record
        self._run_config = parts.run_config
        self._algorithm = parts.algorithm
        self._early = early
        self._racing = record.raced if record else parts.run_config.plan.real_time
        self._deadline = None if record else parts.run_config.settings.round_deadline
        """For each phase by itself: a stage's messages, the training, and the clients' tests."""
        self._dynamic = DynamicMean(parts.run_config.setup.model)
        self._training: JobGroup | None = None
        self._staleness: Mapping[ClientId, int] = {}
        self._excluded = 0
        self._retired: tuple[ClientId, ...] = ()
        self._absent: set[ClientId | None] = set()
        self._memories: dict[ClientId | None, bytes] = {}

    def prepare(self) -> None:
        """Choose the cohort and set it training."""
        self._algorithm.begin(self.number, self._setup.roster, self._ask)
        try:
            self._start_training()
        except RoundAborted as reason:
            self.skipped = str(reason)

    def train(self, stopwatch: Stopwatch) -> None:
        """Gather the updates, and move the weights by them."""
        algorithm, plan = self._algorithm, self._run_config.plan
        if self._early:
            self._log_start()
        if self.skipped is None:
            total, updates = self._gather()
            stopwatch.lap("train")
            self._check_trainer()
            try:
                if self.record and self.record.done.skipped is not None:
                    raise RoundAborted(self.record.done.skipped)
                if (count := len(total.clients) if total else 0) < plan.quorum:
                    raise RoundAborted(
                        f"{count} updates counted, below the quorum of {plan.quorum}"
                    )
                algorithm.advance(total, updates, self._settings.server_lr)
            except RoundAborted as reason:
                self.skipped = str(reason)
        self._parts.states.settle(self.number, counts=self.skipped is None)
        if self.skipped is None:
            self._merge_dynamic_state()
            algorithm.publish()
        else:
            algorithm.abort()
        for name, value in algorithm.metrics.items():
            self.metrics_log.record("train", name, value)

    def drop_turns(self) -> None:
        """Call off the turns that outlast their round, since the run ends."""

    def start_test(self, *, due: bool) -> JobGroup:
        """Start the round's tests, if they are `due`. A client that is still training is left
        out."""
        parts, named = self._parts, self._setup.test_clients
        absent = (
            parts.without | parts.turns.keys() | (self.record.untested if self.record else set())
        )
        clients = (
            [c for c in (self.testable if named is None else named) if c not in absent]
            if due
            else []
        )
        return round_tests.start_tests(
            parts.scheduler,
            self._broadcast(self._algorithm.published, clients, self._dynamic_state()),
            clients,
            partial(parts.states.get, round=self.number),
            central=due and self._run_config.setup.test_data is not None,
            racing=self._deadline is not None,
        )

    def finish_test(self, group: JobGroup) -> None:
        scheduler, health = self._parts.scheduler, self._parts.health
        round_tests.finish_tests(scheduler, group, self.metrics_log, health, self._deadline)

    def _start_training(self) -> None:
        settings, algorithm, record = self._run_config.settings, self._algorithm, self.record
        size = self._settings.cohort + settings.over_select
        self._retired = record.retired if record else self._left_out_of_draw(size)
        chosen = algorithm.choose_cohort(size, self._retired)
        self._started(len(chosen.clients))
        self._staleness = chosen.staleness
        starts = {age: algorithm.starting_point(age) for age in {0, *chosen.staleness.values()}}
        algorithm.retain(chosen.retain)
        announced = algorithm.announce() | self._dynamic_state()
        notes = algorithm.brief(chosen.clients)
        order = list(notes)
        if record and self._racing:
            order = list(dict.fromkeys([*filter(notes.__contains__, record.accepted), *notes]))
        broadcasts = {
            age: self._broadcast(weights, order, announced, age) for age, weights in starts.items()
        }
        specs: list[JobSpec] = []
        for age, run in itertools.groupby(order, lambda each: chosen.staleness.get(each, 0)):
            specs += self._specs(broadcasts[age], list(run), settings.block_size)

        without, states = self._parts.without, self._parts.states
        number, memories = self.number, self._memories

        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            if client in without or (record and client not in record.accepted):
                return Assignment(client, excuse=EXCLUDED)
            state = states.get(client, number - 1)
            return Assignment(client, state, memories.get(client), notes[client])

        racing = self._racing and not record
        goal = self._settings.cohort if racing and settings.over_select else None
        self._training = self._parts.scheduler.start(
            "train", specs, assign, racing=racing, goal=goal
        )

    def _left_out_of_draw(self, size: int) -> tuple[ClientId, ...]:
        """As many retired sites as others can replace. The cohort keeps its size, on which a
        masking threshold depends. A privacy account assumes draws from the whole population."""
        roster, parts = self._setup.roster, self._parts
        spare = 0 if self._run_config.plan.protection else max(len(roster) - size, 0)
        retired = [client for client in parts.scheduler.retired() if client in roster][:spare]
        for client in retired:
            message = (
                f"Site {client!r} has retired or declined, so others are drawn in its place. It is "
                "drawn again if it joins with a policy that allows more."
            )
            parts.health.warn("client-retired", message, str(client))
        return tuple(retired)

    def _started(self, cohort: int) -> None:
        self.cohort = cohort
        if not self._early:
            self._log_start()

    def _log_start(self) -> None:
        started = RoundStarted(self.cohort, self._racing, self._retired, round=self.number)
        self._parts.log.append(started)

    def _broadcast(
        self,
        weights: Weights,
        clients: Iterable[ClientId],
        announced: dict[int, Weights],
        staleness: int = 0,
    ) -> Broadcast:
        return Broadcast(
            round=self.number,
            rounds=0 if self.rounds == self._run_config.plan.rounds else self.rounds,
            weights=weights,
            staleness=staleness,
            announced=announced,
            config=self._settings.config,
            clients=self._setup.data_of(clients),
        )

    def _check_trainer(self) -> None:
        asked = self.cohort - self._excluded - len(self._absent)
        failed = [client for client in self.metrics_log.failed if client not in self._absent]
        self._parts.detector.population = len(self._setup.roster) - len(self._parts.without)
        last = self.number == self.rounds
        if not self.record and self._parts.detector.is_broken(asked, failed, last_round=last):
            raise AllClientsFailed(
                f"Every client failed in round {self.number}. {self.metrics_log.first_error}"
            )

    def _dynamic_state(self) -> dict[int, Weights]:
        return {dynamic.PLACE: self._algorithm.dynamic} if self._algorithm.dynamic else {}

    def _merge_dynamic_state(self) -> None:
        algorithm, layout = self._algorithm, self._run_config.setup.terms.layout
        algorithm.dynamic, disputed = self._dynamic.result(algorithm.dynamic, layout)
        if disputed:
            self._parts.health.warn(
                "state-not-federated",
                f"The clients' values of the model's {disputed[0]!r:.200} cannot be averaged: they "
                "differ in shape or kind, or only some clients changed it. It keeps its old value. "
                "Give it one shape and finite values before federating, or use Context.state.",
                "disputed",
            )

    def _gather(self) -> tuple[Total | None, list[Update]]:
        total, updates, scheduler = Sum(), list[Update](), self._parts.scheduler
        group, self._training = self._training, None  # It holds the old weights.
        assert group is not None
        for result in scheduler.results(group, self._deadline):
            if result.total is not None:
                own = scheduler.keep_delta(result.total.delta) if total.empty else None
                total.add(result.total, own=own)
            updates += result.updates
            for outcome in result.outcomes:
                self._trained(outcome, self._staleness.get(outcome.client, 0))  # type: ignore[arg-type]
            del result
        release_memory()
        return total.total(), updates

    def _trained(self, outcome: Outcome, staleness: int) -> None:
        if outcome.problem == EXCLUDED:
            self._excluded += 1
            outcome = structs.replace(outcome, status="rejected")
        if outcome.absent:
            self._absent.add(outcome.client)
        self.metrics_log.trained(outcome, staleness)
        self._parts.health.trained(outcome)
        if outcome.status == "done" and outcome.client is not None:
            if self._run_config.setup.terms.dynamic_state and outcome.examples.get("train"):
                self._dynamic.add(outcome.dynamic, outcome.examples["train"])
            if outcome.state is not None:
                self._parts.states.put(outcome.client, self.number, outcome.state)
            if outcome.memory is not None:
                self._memories[outcome.client] = outcome.memory
            if outcome.testable:
                self.testable.append(outcome.client)

    def _ask(self, place: int, messages: Mapping[ClientId, bytes]) -> dict[ClientId, bytes]:
        memories = self._memories

        def assign(client: ClientId | None) -> Assignment:
            assert client is not None
            return Assignment(client, None, memories.get(client), {place: messages[client]})

        replies, scheduler = {}, self._parts.scheduler
        config, added = self._settings.config, self._setup.data_of(messages)
        broadcast = Broadcast(round=self.number, weights={}, config=config, clients=added)
        specs = self._specs(broadcast, list(messages))
        group = scheduler.start("ask", specs, assign, racing=self._deadline is not None)
        for result in scheduler.results(group, self._deadline):
            for outcome in result.outcomes:
                if outcome.status != "done" or outcome.client is None:
                    self.metrics_log.failure(outcome, "train")
                    self._parts.health.heard(outcome)
                    continue
                replies[outcome.client] = outcome.reply
                if outcome.memory is not None:
                    self._memories[outcome.client] = outcome.memory
        return replies

    def _specs(
        self, broadcast: Broadcast, clients: Sequence[ClientId], size: int | None = None
    ) -> list[JobSpec]:
        # In a race, a straggler must not take the rest of its block with it.
        count = len(clients) if self._racing else size and math.ceil(len(clients) / size)
        return [(broadcast, block) for block in blocks(clients, count)]
