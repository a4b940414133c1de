"""The suite for strategies and stages: the same bytes on any worker, and after any restart."""

import copy
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct, structs

from fedcore.engine import Federation, RunResult
from fedcore.errors import FedcoreWarning
from fedcore.events import ClientFailed, RoundCompleted, UpdateRejected
from fedcore.executors import InProcess
from fedcore.ports.executor import ClusterInfo, Session, WorkerConfig
from fedcore.ports.jobs import Job
from fedcore.ports.plan import StrategyLike
from fedcore.ports.stage import Stage
from fedcore.ports.store import EventStore
from fedcore.strategies import FedAvg
from fedcore.testing import sample
from fedcore.testing.assertions import require, require_same, without_warnings
from fedcore.weights import Weights, weights_sha256
from fedcore.work import pickling

_ROUNDS = 4
_FAULTY = ("raises", "poisons")
_OF_THE_FAULTY = ("client-failed", "update-rejected", "client-never-counted", "round-skipped")


def check_strategy(strategy: StrategyLike | Stage, **settings: Any) -> None:
    """Check a strategy or one stage, by federating a small model with it.

    It must give the same bytes on a second run, with its stages copied as for a worker, and after a
    resume. It must leave the global weights unchanged, and survive a client that raises and one
    that trains to NaN.

    `settings` go to `Federation`. To check a stage in another place, pass it there, as in
    `check_strategy(FedAvg(), compression=stage)`.
    """
    settings["strategy"] = FedAvg() | strategy if isinstance(strategy, Stage) else strategy
    unused = copy.deepcopy(settings)
    first = _run(settings, executor=_CheckingExecutor())
    _check_outcomes(first)
    for each in first.warnings:
        if each.code not in _OF_THE_FAULTY:
            warnings.warn(FedcoreWarning(each.message, each.code), stacklevel=2)
    require_same(
        _run(settings, executor=InProcess()).weights,
        first.weights,
        "A second run, with one instance for clients and server, must give the same weights. "
        "Keep what changes in server.state or visit.state, and draw on seeded generators only.",
    )
    with tempfile.TemporaryDirectory() as folder:
        for last in (2, _ROUNDS):
            parts = {**copy.deepcopy(unused), "stopping": _After(last)}
            resumed = _run(parts, executor=_CheckingExecutor(), run_dir=folder)
            resumed.store.close()
    require_same(
        resumed.weights,
        first.weights,
        "A run that is resumed with new instances must give the same weights. "
        "Only server.state and visit.state outlive a restart.",
    )


def _run(settings: dict[str, Any], **overrides: Any) -> RunResult:
    clients = sample.clients(*sample.HONEST, *_FAULTY)
    arguments: dict[str, Any] = {"cohort": len(clients) - 1, "seed": 5, **settings, **overrides}
    with without_warnings():
        return Federation(sample.task(), sample.model(), clients, _ROUNDS, **arguments).run()


def _check_outcomes(result: RunResult) -> None:
    lost: list[ClientFailed | UpdateRejected] = [*result.store.events(ClientFailed)]
    for event in lost + result.store.events(UpdateRejected):
        require(event.client in _FAULTY, f"A sound client's update must count, but: {event}")
    require(
        any(event.skipped is None for event in result.store.events(RoundCompleted)),
        "Two faulty clients of ten must not make every round keep the old model.",
    )
    require(
        all(tensor.isfinite().all() for tensor in result.weights.values()),
        "The weights must stay finite, though one client trains to NaN.",
    )


class _After(Struct, frozen=True):
    last: int

    def stopping(self, round: int, store: EventStore) -> str | None:
        return "paused" if round >= self.last else None


class _CheckingExecutor:
    """Gives clients copies of the stages, as a worker has, and guards the weights they share."""

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[Session]:
        stages = pickle.loads(pickling.dumps("A stage", setup.terms.stages))
        setup = structs.replace(setup, terms=structs.replace(setup.terms, stages=stages))
        sent: list[tuple[Weights, str]] = []
        with InProcess().open(setup, venue) as session:
            submit = session.submit

            def noting(job: Job) -> None:
                sent.append((job.broadcast.weights, weights_sha256(job.broadcast.weights)))
                submit(job)

            session.submit = noting  # type: ignore[method-assign]
            yield session
        require(
            all(weights_sha256(weights) == digest for weights, digest in sent),
            "The global weights are read only, but a hook changed them in place.",
        )
