"""The rounds, one after another: train, test, commit, then ask the policies."""

import traceback
from numbers import Real

from msgspec import structs

from fedcore.clients import ClientId
from fedcore.engine import scheduling, setting_checks
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.buffered_round import BufferedRound
from fedcore.engine.controls import RoundGate
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobScheduler, StopRequested
from fedcore.engine.recovery import RunStorage
from fedcore.engine.retention import Retention
from fedcore.engine.round import Round, RunParts, Stopwatch
from fedcore.engine.run_config import RunConfig
from fedcore.engine.steering import Steering
from fedcore.errors import RunFailed
from fedcore.events import (
    Event,
    ModelTested,
    RoundCompleted,
    RoundTimed,
    SettingChanged,
    SubscriberFailed,
    UpdateAccepted,
)
from fedcore.ports.plan import ArrivalScheduler
from fedcore.ports.policy import Settings
from fedcore.stores.saved_states import Snapshot
from fedcore.weights import Weights, weights_digest


class RoundLoop:
    def __init__(
        self,
        run_config: RunConfig,
        storage: RunStorage,
        health: RunHealth,
        steering: Steering,
        gate: RoundGate,
        snapshot: Snapshot,
    ) -> None:
        self.completed = round = gate.begun
        self.weights: Weights = snapshot.weights
        """Those of the last completed round."""
        self._run_config = run_config
        self._storage = storage
        self._health = health
        self._steering = steering
        self._gate = gate
        self._first = round + 1
        self._next: Round | None = None
        self._committing: tuple[int, Weights] | None = None
        self._untested: list[ClientId] | None = None
        """If the last round had no test, those of its cohort that have data for one."""
        self._scheduled: dict[str, float] = snapshot.server.get("scheduled", {})
        roster = steering.at(round + 1).roster
        self._algorithm = Algorithm(
            run_config, storage.store, self._record, health.warn, round, roster, snapshot
        )
        last = storage.store.last(RoundCompleted)
        self._elapsed = last.elapsed if last else 0.0
        self._retention = Retention(run_config, storage)
        buffered = isinstance(run_config.plan.strategy.pacing, ArrivalScheduler)
        self._round_class = BufferedRound if buffered else Round
        if round and not {"val", "test"} & storage.store.final_metrics().keys():
            self._untested = []
        if storage.watch is not None:
            storage.watch.hold(round)
        if round:  # The crash may have come between the commit and its checkpoint.
            self._retention.apply(round)

    def run(self, scheduler: JobScheduler) -> str:
        """Run rounds until there is a reason to end, and return it."""
        storage, gate = self._storage, self._gate
        proven = storage.store.last(UpdateAccepted) is not None
        parts = RunParts(
            run_config=self._run_config,
            algorithm=self._algorithm,
            scheduler=scheduler,
            states=storage.committer.clients,
            log=storage.log,
            health=self._health,
            detector=scheduling.FailureDetector(len(self._run_config.roster), proven=proven),
            without=self._steering.without,
            turns={},
        )
        try:
            self._health.channel.raise_if_strict()
            self._test_baseline(parts)
            while (reason := self._begin_or_end(scheduler)) is None:
                self._run_round(parts)
            if self._run_config.recording is None:
                self._test_final_model(parts)
        except StopRequested:
            return "stopped"
        finally:
            gate.set(over=True)
        if reason != "stopped":
            self._health.ended()
        self._health.channel.raise_if_strict()
        self.check_folder()
        return reason

    def newest_weights(self) -> Weights:
        """The last committed weights, for any thread. A reader can get `RoundCompleted` before the
        commit has returned here, and must then find that round's weights."""
        if committing := self._committing:
            done = self._storage.store.last(RoundCompleted)
            if done is not None and done.round >= committing[0]:
                return committing[1]
        return self.weights

    def check_folder(self) -> None:
        if self._storage.watch is not None:
            self._storage.watch.check()

    def close(self) -> None:
        """Let go of the executor's memory, in which the weights may lie."""
        self._storage.files.outlast_executor()
        self.weights, self._next, self._committing = {}, None, None
        self._algorithm.close()

    def mirror(self, *, wait: bool) -> None:
        run_config = self._run_config
        if run_config.mirror is None or run_config.folder is None:
            return
        self.check_folder()
        try:
            run_config.mirror.push(run_config.folder, wait=wait)
        except Exception as error:
            if wait:
                raise RunFailed(
                    f"The run is safe in {run_config.folder}, but its storage= cannot be reached: "
                    f"{error}. Start the run again when it can."
                ) from error
            name = type(run_config.mirror).__name__
            self._health.channel.subscriber_failed(SubscriberFailed(name, traceback.format_exc()))

    def _begin_or_end(self, scheduler: JobScheduler) -> str | None:
        """Return the reason to end, or else mark the next round as begun, so that later commands
        apply to the one after it."""
        gate = self._gate
        with gate.between_rounds(hold=self._next is None):
            reason = self._reason_to_end() or scheduler.reason_to_end(self._run_config.plan.quorum)
            reason = reason or ("stopped" if gate.stopping else None)
            if reason is None:
                gate.begun = gate.current = self.completed + 1
            gate.over = reason is not None
            return reason

    def _reason_to_end(self) -> str | None:
        if (recording := self._run_config.recording) is not None:
            return "replayed" if recording.is_over(self.completed) else None
        if self.completed >= self._steering.at(self.completed + 1).rounds:
            return "completed"
        store, rules = self._storage.store, self._run_config.plan.stopping
        reasons = (rule.stopping(self.completed, store) for rule in rules)
        return next((str(reason) for reason in reasons if reason), None)

    def _may_begin_early(self, number: int) -> bool:
        with (gate := self._gate).changed:
            if gate.paused or gate.stopping or number > self._steering.at(number).rounds:
                return False
            gate.begun = number
            return True

    def _run_round(self, parts: RunParts) -> None:
        log, committer, run_config = self._storage.log, self._storage.committer, self._run_config
        self._health.channel.round = number = self.completed + 1
        stopwatch, recording = Stopwatch(), run_config.recording
        round, self._next = self._next or self._prepared(number, parts), None
        stopwatch.lap("sample")
        round.train(stopwatch)
        stopwatch.lap("aggregate")
        if last := number == round.rounds and not recording:
            round.drop_turns()
        due = number % run_config.settings.test_every == 0 or last
        tests = round.start_test(due=round.record.tested if round.record else due)
        overlaps = run_config.settings.overlap and parts.scheduler.overlaps
        if overlaps and self._may_begin_early(number + 1):
            self._next = self._prepared(number + 1, parts)
        round.finish_test(tests)
        stopwatch.lap("test")

        snapshot = self._algorithm.snapshot()
        if self._scheduled:
            snapshot.server["scheduled"] = self._scheduled
        digest = weights_digest(snapshot.weights) if run_config.folder or recording else ""
        stopwatch.lap("commit")
        self._elapsed += sum(stopwatch.phases.values())
        counted, metrics = stopwatch.phases["commit"], round.metrics_log
        done = RoundCompleted(
            metrics.merged(), metrics.accepted, round.skipped, self._elapsed, digest, round=number
        )
        self.check_folder()
        if recording and round.record:
            recording.compare(round.record, done, snapshot, metrics.first_error)
        self._committing = number, snapshot.weights
        committer.complete(number, snapshot, done)
        self.completed, self.weights, self._committing = number, snapshot.weights, None
        if self._storage.watch is not None:
            self._storage.watch.hold(number)
        self._untested = None if due else round.testable
        stopwatch.lap("commit")

        self._retention.apply(number)
        self.mirror(wait=False)
        stopwatch.lap("checkpoint")
        self._elapsed += stopwatch.phases["commit"] - counted + stopwatch.phases["checkpoint"]
        log.append(RoundTimed(stopwatch.phases, round=number))
        self._health.completed(done, asked=round.cohort, tested=due)
        self._health.channel.raise_if_strict()

    def _test_baseline(self, parts: RunParts) -> None:
        if not self._run_config.settings.baseline or self._storage.store.events(
            ModelTested, round=0
        ):
            return
        if self.completed:
            self._health.warn(
                "baseline-too-late",
                "baseline=True comes after the run's first round, so no baseline is taken. "
                "For one, run fork(at=0, rounds=1, baseline=True).",
            )
        else:
            self._test_now(parts, [])

    def _test_final_model(self, parts: RunParts) -> None:
        if parts.turns:
            self._round(self.completed, parts).drop_turns()
        if self._untested is not None:
            self._test_now(parts, self._untested)

    def _test_now(self, parts: RunParts, testable: list[ClientId]) -> None:
        round = self._round(self.completed, parts)
        round.testable = testable
        round.finish_test(round.start_test(due=True))
        if metrics := round.metrics_log.merged():
            self._storage.log.commit(ModelTested(metrics, round=self.completed))

    def _round(self, number: int, parts: RunParts) -> Round:
        """A round that only tests. The baseline has the first round's settings."""
        settings = self._steering.settings(max(number, 1), self._storage.store)[1]
        return self._round_class(number, self._steering.at(number), settings, parts)

    def _prepared(self, number: int, parts: RunParts) -> Round:
        given, settings = self._steering.settings(number, self._storage.store)
        unscheduled = _numbers(given)
        for name, value in _numbers(settings).items():
            if value != self._scheduled.get(name, unscheduled.get(name)):
                self._scheduled[name] = value
                self._storage.log.append(SettingChanged(name, value, round=number))
        recording, setup = self._run_config.recording, self._steering.at(number)
        if number == self._first:
            overlaps = parts.scheduler.overlaps
            for notice in setting_checks.notices(self._run_config, setup, settings, overlaps):
                self._health.channel.warn(notice)
            self._health.channel.raise_if_strict()
        record = recording.round(number) if recording else None
        early = number > self._gate.current
        round = self._round_class(number, setup, settings, parts, record, early=early)
        round.prepare()
        return round

    def _record(self, event: Event) -> None:
        self._storage.log.commit(structs.replace(event, round=self._gate.current))
        self.mirror(wait=True)


def _numbers(settings: Settings) -> dict[str, float]:
    values = {"cohort": settings.cohort, "server_lr": settings.server_lr, **settings.config}
    return {k: float(v) for k, v in values.items() if isinstance(v, Real) and v == v}
