"""The event stores' suite: every query must agree with a plain reading of the run's events."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from fedcore.checkpointing import KeepLastN
from fedcore.context import Context
from fedcore.engine import Federation
from fedcore.errors import FedcoreError, RunFailed
from fedcore.events import Event, MetricRecorded, PrivacySpent, RoundCompleted, RoundStarted
from fedcore.executors import InProcess
from fedcore.metrics import Direction, Split
from fedcore.ports.stage import ServerContext, Stage, Total
from fedcore.ports.store import EventStore
from fedcore.results import TestResult
from fedcore.strategies import Strategy
from fedcore.tasks import FLTask, federate
from fedcore.testing import sample
from fedcore.testing.assertions import Nonconformance, require_same, without_warnings
from fedcore.testing.scripted import ScriptedStore
from fedcore.weights import Weights

_SCORES = {1: math.nan, 2: 3.0, 4: 1.0, 5: 3.0, 6: 1.0}
"""With a NaN, a gap in round 3, and a tie at each end."""
_ROUNDS, _CRASH = 6, 4


class _Crash(RunFailed):
    pass


class _Crashing(Stage, frozen=True):
    armed: bool

    def settings(self) -> dict[str, Any]:
        return {}

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        if self.armed and server.round == _CRASH:
            raise _Crash
        return delta


@federate.tester.pytorch
def _score(model: nn.Module, data: Dataset[Any], context: Context) -> TestResult:
    scores = {"score": _SCORES[context.round]} if context.round in _SCORES else {}
    return TestResult(loss=1 / context.round, metrics=scores)


def check_event_store(open_store: Callable[[Path], EventStore]) -> None:
    """Check every query of an event store, on a run that crashed and was resumed.

    The suite writes the run. `open_store` gets its folder, and must return your store for it.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with without_warnings():
            heard, weights = _write_run(Path(folder))
        store = open_store(Path(folder))
        truth = ScriptedStore(heard)
        _check_events(store, truth)
        _check_metrics(store, truth)
        require_same(store.checkpoints(), [5, 6], "checkpoints must list the rounds kept.")
        require_same(store.load(_ROUNDS), weights, "load must give the round's weights.")
        try:
            store.load(1)
        except FedcoreError:
            return
        raise Nonconformance("load must raise a FedcoreError for a round that is not kept.")


def _write_run(folder: Path) -> tuple[list[Event], Weights]:
    """The events that stand, as a subscriber heard them, and the final weights."""
    heard: list[Event] = []

    def federation(*, crashing: bool) -> Federation:
        return Federation(
            FLTask.from_trainer_and_tester(sample.train, _score),
            sample.model(),
            sample.clients("a", "b"),
            _ROUNDS,
            strategy=Strategy(_Crashing(armed=crashing)),
            checkpointing=KeepLastN(2),
            executor=InProcess(),
            subscribers=[heard.append],
            run_dir=folder,
        )

    with suppress(_Crash):
        federation(crashing=True).run()
    heard[:] = [each for each in heard if not (each.provisional and each.round == _CRASH)]
    result = federation(crashing=False).run()
    result.store.close()
    return heard, result.weights


def _check_events(store: EventStore, truth: ScriptedStore) -> None:
    selections: list[tuple[type[Event], ...]] = [(), (MetricRecorded,), (PrivacySpent,)]
    selections.append((RoundCompleted, RoundStarted))
    middle = truth.events(RoundCompleted)[1].seq
    for kinds, after, round, limit in product(
        selections, (0, middle), (None, _CRASH), (None, 0, 2)
    ):
        require_same(
            store.events(*kinds, after=after, round=round, limit=limit),
            truth.events(*kinds, after=after, round=round, limit=limit),
            f"events({[kind.__name__ for kind in kinds]}, {after=}, {round=}, {limit=}) must give "
            "the matching events in order, without those of the abandoned attempt.",
        )
    for kind in (RoundCompleted, MetricRecorded, PrivacySpent):
        require_same(store.last(kind), truth.last(kind), "last must give the newest, or None.")


def _check_metrics(store: EventStore, truth: ScriptedStore) -> None:
    def agree(method: str, *arguments: Any, **options: Any) -> None:
        require_same(
            getattr(store, method)(*arguments, **options),
            getattr(truth, method)(*arguments, **options),
            f"{method}{arguments} must follow from the RoundCompleted events.",
        )

    splits: tuple[Split, ...] = ("train", "val", "test")
    directions: tuple[Direction, ...] = ("lowest", "highest")
    for name, split in product(("score", "loss", "absent"), splits):
        for round in range(_ROUNDS + 2):
            agree("find_metric", name, round, split)
            agree("series", name, split, after=round)
        for direction in directions:
            agree("find_round", name, direction, split)
        for key, start in (("one", ()), ("one", ()), ("other", ("start",))):
            agree("fold", key, name, split, start, lambda seen, *point: (*seen, point))
    agree("find_round", "loss", None, "val")
