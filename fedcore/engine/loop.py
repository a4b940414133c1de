"""The rounds, one after another: train, test, commit, then ask the policies."""

import threading
import traceback
from numbers import Real

from msgspec import structs

from fedcore.checkpointing.strategy import DefaultRetention
from fedcore.clients import ClientId
from fedcore.engine import scheduling
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobScheduler, StopRequested
from fedcore.engine.recovery import RunStorage
from fedcore.engine.round import Round, Stopwatch
from fedcore.engine.run_config import RunConfig
from fedcore.errors import RunFailed
from fedcore.events import (
    CheckpointSaved,
    Event,
    ModelTested,
    RoundCompleted,
    RoundTimed,
    SettingChanged,
    SubscriberFailed,
    UpdateAccepted,
)
from fedcore.ports.policy import Delete, Save, Settings
from fedcore.stores.committer import Snapshot
from fedcore.weights import Weights


class RoundLoop:
    def __init__(
        self,
        run_config: RunConfig,
        storage: RunStorage,
        health: RunHealth,
        round: int,
        snapshot: Snapshot,
    ) -> None:
        self.completed = self.current = round
        self.weights: Weights = snapshot.weights
        """Those of the last completed round."""
        self._run_config = run_config
        self._storage = storage
        self._health = health
        self._next: Round | None = None
        self._untested: list[ClientId] | None = None
        """If the last round had no test, those of its cohort that have data for one."""
        self._scheduled: dict[str, float] = snapshot.server.get("scheduled", {})
        self._algorithm = Algorithm(run_config, storage.store, self._record, round, snapshot)
        last = storage.store.last(RoundCompleted)
        self._elapsed = last.elapsed if last else 0.0
        proven = storage.store.last(UpdateAccepted) is not None
        self._detector = scheduling.FailureDetector(len(run_config.roster), proven=proven)
        self._default = (
            policy.label if isinstance(policy := run_config.checkpointing, DefaultRetention) else ""
        )
        saved = storage.store.events(CheckpointSaved) if self._default else []
        self._protected = {each.round for each in saved if each.default != self._default}
        """A policy that the user did not choose leaves other policies' checkpoints alone."""
        if round and not {"val", "test"} & storage.store.final_metrics().keys():
            self._untested = []
        if storage.watch is not None:
            storage.watch.hold(round)
        if round:  # The crash may have come between the commit and its checkpoint.
            self._checkpoint()

    def reason_to_end(self) -> str | None:
        plan = self._run_config.plan
        if self.completed >= plan.rounds:
            return "completed"
        reasons = (rule.stopping(self.completed, self._storage.store) for rule in plan.stopping)
        return next((str(reason) for reason in reasons if reason), None)

    def run(self, scheduler: JobScheduler, stop_after_round: threading.Event) -> str:
        """Run rounds until there is a reason to end, and return it."""
        try:
            self._health.channel.raise_if_strict()
            while (reason := self.reason_to_end()) is None and not stop_after_round.is_set():
                self._run_round(scheduler)
            self._test_final_model(scheduler)
        except StopRequested:
            return "stopped"
        if reason is not None:
            self._health.ended()
        self._health.channel.raise_if_strict()
        self.check_folder()
        return reason or "stopped"

    def check_folder(self) -> None:
        if self._storage.watch is not None:
            self._storage.watch.check()

    def close(self) -> None:
        """Let go of the executor's memory, in which the weights may lie."""
        self._storage.files.outlast_executor()
        self.weights, self._next = {}, None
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

    def _run_round(self, scheduler: JobScheduler) -> None:
        log, committer, run_config = self._storage.log, self._storage.committer, self._run_config
        self._health.channel.round = self.current = number = self.completed + 1
        stopwatch = Stopwatch()
        round, self._next = self._next or self._prepared(number, scheduler), None
        stopwatch.lap("sample")
        round.train(self._detector, stopwatch)
        stopwatch.lap("aggregate")
        due = number % run_config.settings.test_every == 0 or number == run_config.plan.rounds
        tests = round.start_test(due=due)
        if run_config.settings.overlap and scheduler.overlaps and number < run_config.plan.rounds:
            self._next = self._prepared(number + 1, scheduler)
        round.finish_test(tests)
        stopwatch.lap("test")

        snapshot = self._algorithm.snapshot()
        if self._scheduled:
            snapshot.server["scheduled"] = self._scheduled
        self._elapsed += sum(stopwatch.phases.values())
        metrics_log = round.metrics_log
        done = RoundCompleted(
            metrics_log.merged(), metrics_log.accepted, round.skipped, self._elapsed, round=number
        )
        self.check_folder()
        committer.complete(number, snapshot, done)
        if self._storage.watch is not None:
            self._storage.watch.hold(number)
        self._untested = None if due else round.testable
        self.completed, self.weights = number, snapshot.weights
        stopwatch.lap("commit")

        self._checkpoint()
        self.mirror(wait=False)
        stopwatch.lap("checkpoint")
        self._elapsed += stopwatch.phases["commit"] + stopwatch.phases["checkpoint"]
        log.append(RoundTimed(stopwatch.phases, round=number))
        self._health.completed(done, asked=round.cohort, tested=due)
        self._health.channel.raise_if_strict()

    def _test_final_model(self, scheduler: JobScheduler) -> None:
        if self._untested is None:
            return
        round = self._round(self.completed, self._settings_of(self.completed)[1], scheduler)
        round.testable = self._untested
        round.finish_test(round.start_test(due=True))
        if metrics := round.metrics_log.merged():
            self._storage.log.commit(ModelTested(metrics, round=self.completed))

    def _prepared(self, number: int, scheduler: JobScheduler) -> Round:
        given, settings = self._settings_of(number)
        unscheduled = _numbers(given)
        for name, value in _numbers(settings).items():
            if value != self._scheduled.get(name, unscheduled.get(name)):
                self._scheduled[name] = value
                self._storage.log.append(SettingChanged(name, value, round=number))
        (round := self._round(number, settings, scheduler)).prepare()
        return round

    def _round(self, number: int, settings: Settings, scheduler: JobScheduler) -> Round:
        storage, config = self._storage, self._run_config
        parts = (config, self._algorithm, scheduler, storage.committer.clients, storage.log)
        return Round(number, settings, *parts, self._health, early=number > self.current)

    def _checkpoint(self) -> None:
        actions = self._run_config.checkpointing.checkpointing(self.completed, self._storage.store)
        save = Save() in actions
        unwanted = {each.round for each in actions if isinstance(each, Delete)}
        # After a restart the round may be kept already, and a strategy may both save and drop it.
        delete = unwanted - {self.completed} if save else unwanted
        self._storage.committer.checkpoint(
            self.completed, save=save, delete=delete - self._protected, default=self._default
        )

    def _settings_of(self, round: int) -> tuple[Settings, Settings]:
        """As they were given, and as the schedules have them."""
        run_config, plan = self._run_config, self._run_config.plan
        settings = given = Settings(
            config=dict(run_config.config(round)),
            cohort=plan.cohort or plan.population,
            server_lr=plan.strategy.server_lr,
        )
        for schedule in run_config.schedules:
            settings = schedule.adjust(settings, round, self._storage.store)
        cohort = max(plan.quorum, min(settings.cohort, plan.population))
        return given, structs.replace(settings, cohort=cohort)

    def _record(self, event: Event) -> None:
        self._storage.log.commit(structs.replace(event, round=self.current))
        self.mirror(wait=True)


def _numbers(settings: Settings) -> dict[str, float]:
    values = {"cohort": settings.cohort, "server_lr": settings.server_lr, **settings.config}
    return {k: float(v) for k, v in values.items() if isinstance(v, Real) and v == v}
