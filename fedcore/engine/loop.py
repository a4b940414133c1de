"""The rounds, one after another: play, commit, then ask the policies."""

import threading
import traceback
from numbers import Real

from msgspec import structs

from fedcore import rules
from fedcore.engine.algorithm import Algorithm
from fedcore.engine.dispatch import Dispatch, Halted
from fedcore.engine.recipe import Recipe
from fedcore.engine.recovery import Books
from fedcore.engine.round import Round, Stopwatch
from fedcore.errors import RunFailed
from fedcore.events import (
    Event,
    RoundCompleted,
    RoundTimed,
    SettingChanged,
    SubscriberFailed,
    UpdateAccepted,
)
from fedcore.ports.policy import Delete, Save, Settings
from fedcore.stores.journal import Snapshot
from fedcore.weights import Weights


class Loop:
    def __init__(self, recipe: Recipe, books: Books, round: int, snapshot: Snapshot) -> None:
        self.completed = self.current = round
        self.weights: Weights = snapshot.weights
        """Those of the last completed round."""
        self._recipe = recipe
        self._books = books
        self._next: Round | None = None
        self._scheduled: dict[str, float] = snapshot.server.get("scheduled", {})
        self._algorithm = Algorithm(recipe, books.store, self._record, round, snapshot)
        last = books.store.last(RoundCompleted)
        self._elapsed = last.elapsed if last else 0.0
        proven = books.store.last(UpdateAccepted) is not None
        self._watch = rules.FailureWatch(len(recipe.roster), proven=proven)
        if round:  # The crash may have come between the commit and its checkpoint.
            self._checkpoint()

    def reason_to_end(self) -> str | None:
        plan = self._recipe.plan
        if self.completed >= plan.rounds:
            return "completed"
        reasons = (rule.stopping(self.completed, self._books.store) for rule in plan.stopping)
        return next((str(reason) for reason in reasons if reason), None)

    def run(self, dispatch: Dispatch, wind_down: threading.Event) -> str:
        """Play rounds until there is a reason to end, and return it."""
        try:
            while (reason := self.reason_to_end()) is None:
                if wind_down.is_set():
                    raise Halted
                self._play(dispatch)
        except Halted:
            return "stopped"
        return reason

    def close(self) -> None:
        """Let go of the executor's memory, in which the weights may lie."""
        self._books.journal.outlast_executor()
        self.weights, self._next = {}, None
        self._algorithm.close()

    def mirror(self, *, wait: bool) -> None:
        recipe, log = self._recipe, self._books.log
        if recipe.mirror is None or recipe.folder is None:
            return
        try:
            recipe.mirror.push(recipe.folder, wait=wait)
        except Exception as error:
            if wait:
                raise RunFailed(
                    f"The run is safe in {recipe.folder}, but its storage= cannot be reached: "
                    f"{error}. Start the run again when it can."
                ) from error
            name = type(recipe.mirror).__name__
            log.append(SubscriberFailed(name, traceback.format_exc(), round=self.current))

    def _play(self, dispatch: Dispatch) -> None:
        log, journal, recipe = self._books.log, self._books.journal, self._recipe
        self.current = number = self.completed + 1
        stopwatch = Stopwatch()
        round, self._next = self._next or self._prepared(number, dispatch), None
        stopwatch.lap("sample")
        round.train(self._watch, stopwatch)
        stopwatch.lap("aggregate")
        tests = round.start_test()
        if recipe.overlap and dispatch.overlaps and number < recipe.plan.rounds:
            self._next = self._prepared(number + 1, dispatch)
        round.finish_test(tests)
        stopwatch.lap("test")

        snapshot = self._algorithm.snapshot()
        if self._scheduled:
            snapshot.server["scheduled"] = self._scheduled
        self._elapsed += sum(stopwatch.phases.values())
        board = round.board
        done = RoundCompleted(
            board.merged(), board.accepted, round.skipped, self._elapsed, round=number
        )
        journal.complete(number, snapshot, done)
        self.completed, self.weights = number, snapshot.weights
        stopwatch.lap("commit")

        self._checkpoint()
        self.mirror(wait=False)
        stopwatch.lap("checkpoint")
        self._elapsed += stopwatch.phases["commit"] + stopwatch.phases["checkpoint"]
        log.append(RoundTimed(stopwatch.phases, round=number))

    def _prepared(self, number: int, dispatch: Dispatch) -> Round:
        books, settings = self._books, self._settings(number)
        parts = (self._recipe, self._algorithm, dispatch, books.journal.clients, books.log)
        round = Round(number, settings, *parts, early=number > self.current)
        round.prepare()
        return round

    def _checkpoint(self) -> None:
        actions = self._recipe.checkpointing.checkpointing(self.completed, self._books.store)
        save = Save() in actions
        unwanted = {each.round for each in actions if isinstance(each, Delete)}
        # After a restart the round may be kept already, and a strategy may both save and drop it.
        delete = unwanted - {self.completed} if save else unwanted
        self._books.journal.checkpoint(self.completed, save=save, delete=delete)

    def _settings(self, round: int) -> Settings:
        recipe, plan = self._recipe, self._recipe.plan
        settings = given = Settings(
            config=dict(recipe.config(round)),
            cohort=plan.cohort or plan.population,
            server_lr=plan.strategy.server_lr,
        )
        for schedule in recipe.schedules:
            settings = schedule.adjust(settings, round, self._books.store)
        settings = structs.replace(
            settings, cohort=max(plan.quorum, min(settings.cohort, plan.population))
        )
        unscheduled = _numbers(given)
        for name, value in _numbers(settings).items():
            if value != self._scheduled.get(name, unscheduled.get(name)):
                self._scheduled[name] = value
                self._books.log.append(SettingChanged(name, value, round=round))
        return settings

    def _record(self, event: Event) -> None:
        self._books.log.commit(structs.replace(event, round=self.current))
        self.mirror(wait=True)


def _numbers(settings: Settings) -> dict[str, float]:
    values = {"cohort": settings.cohort, "server_lr": settings.server_lr, **settings.config}
    return {k: float(v) for k, v in values.items() if isinstance(v, Real) and v == v}
