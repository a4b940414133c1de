"""The executors' suite: wherever a job runs, its result is the one that this process computes."""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal

import torch
from msgspec import structs

from fedcore.clients import ClientId
from fedcore.ports.executor import (
    ClusterInfo,
    Collective,
    Executor,
    FinalState,
    ProtocolConfig,
    Session,
    SupportsFinish,
    WorkerConfig,
)
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Progress, Result
from fedcore.ports.platform import Platform
from fedcore.ports.stage import Capability, ClientContext, InteractiveStage, Update
from fedcore.testing import sample
from fedcore.testing.assertions import require, require_same
from fedcore.weights.modules import layout_of, weights_of
from fedcore.work.runner import Runner
from fedcore.work.seeding import borrowed_globals

_TIMEOUT = 5.0
_FAULTY = ("raises", "poisons", "dies", "hangs")


class _Echo(InteractiveStage, frozen=True):
    """Makes the result depend on everything that a job carries."""

    capabilities = Capability.ANSWERS | Capability.SENDS

    def answer(self, message: bytes, client: ClientId, memory: dict[str, Any]) -> bytes:
        memory["heard"] = len(message)
        return message[::-1]

    def send(self, update: Update, visit: ClientContext) -> Update:
        given = len(visit.note) + visit.staleness + visit.memory.get("heard", 0)
        for tensor in update.delta.values():
            tensor += visit.announced["shift"] + given
        return update


def check_executor(
    executor: Executor,
    *,
    isolates: bool = True,
    platform: Platform | None = None,
    patience: float = 300.0,
) -> None:
    """Check that an executor's results equal those of a local run, bit for bit.

    It also checks progress, abandoning and waking, and clients that raise, crash or hang. The suite
    supplies the clients' data, so it does not fit an executor whose clients are real sites.

    Args:
        executor: The executor, of which two sessions are opened.
        isolates: False leaves out the clients that end their process or hang.
        platform: For an executor that spans ranks, the platform that knows them. Call the suite on
            every rank.
        patience: The most seconds that any step may take.
    """
    rank, addresses = platform.get_distributed_addresses() if platform else (0, None)
    clients = sample.clients(*sample.HONEST, *_FAULTY)
    venue = ClusterInfo(roster=sorted(clients), cohort=len(clients), rank=rank, addresses=addresses)
    model = sample.model()
    terms = ProtocolConfig(seed=3, rounds=9, layout=layout_of(model), stages=(_Echo(),))
    summing = WorkerConfig(
        terms=terms, task=sample.task(), model=model, clients=clients, test_data=sample.rows(20)
    )
    collecting = structs.replace(
        summing,
        terms=structs.replace(terms, collect=True),
        client_timeout=_TIMEOUT if isolates else None,
    )
    first: list[Callable[[_SessionCheck], None]] = [
        _training,
        _testing,
        _asking,
        _abandoning,
        _waking,
    ]
    second: list[Callable[[_SessionCheck], None]] = [_training]
    if isolates:
        first.append(lambda check: _surviving(check, "dies"))
        second.append(lambda check: _surviving(check, "hangs"))
    _run_session(executor, summing, venue, first, patience)
    _run_session(executor, collecting, venue, second, patience)


def _run_session(
    executor: Executor,
    setup: WorkerConfig,
    venue: ClusterInfo,
    steps: Sequence[Callable[["_SessionCheck"], None]],
    patience: float,
) -> None:
    weights = weights_of(setup.model, setup.terms.layout)
    ending = FinalState({name: tensor + 1 for name, tensor in weights.items()}, 9, "completed")
    if isinstance(executor, Collective) and not executor.leads(venue):
        require_same(executor.follow(setup, venue), ending, "follow must return the run's ending.")
        return
    with executor.open(setup, venue) as session:
        require(session.capacity >= 1, "A session's capacity must be at least 1.")
        require(isinstance(session.starting, bool), "A session's starting must be a bool.")
        check = _SessionCheck(session, setup, patience)
        for step in steps:
            step(check)
        if isinstance(session, SupportsFinish):
            session.conclude(ending)
    session.wake()
    require_same(weights_of(setup.model, setup.terms.layout), weights, "The model must not change.")


class _SessionCheck:
    def __init__(self, session: Session, setup: WorkerConfig, patience: float) -> None:
        self.session = session
        self.patience = patience
        self.progress: list[Progress] = []
        self._setup = setup
        self._ids = count(1)

    def broadcast(self, round: int) -> Broadcast:
        start = weights_of(self._setup.model, self._setup.terms.layout)
        return Broadcast(
            round=round,
            weights={name: tensor * round for name, tensor in start.items()},
            staleness=round % 2,
            announced={0: {"shift": torch.tensor(round / 8)}},
            config={"lr": 0.01 * round},
        )

    def job(
        self, kind: Literal["train", "test", "ask"], broadcast: Broadcast, *who: Assignment | str
    ) -> Job:
        if kind != "train":
            broadcast = structs.replace(broadcast, config={})
        assignments = tuple(Assignment(each) if isinstance(each, str) else each for each in who)
        return Job(id=next(self._ids), kind=kind, broadcast=broadcast, assignments=assignments)

    def compare(self, jobs: Sequence[Job], expected: Sequence[Job] = ()) -> list[Result]:
        """Run the jobs there, and `expected` (or the same) here. The results must be equal."""
        for job in jobs:
            self.session.submit(job)
        self._wait_for({job.id for job in jobs})
        results = []
        for job, twin in zip(jobs, expected or jobs, strict=True):
            with borrowed_globals(self._setup.threads, torch.device("cpu")):
                results.append(Runner(self._setup).perform(twin))
            clients = [assignment.client for assignment in job.assignments]
            require_same(
                _lasting(self.session.take(job.id)),
                _lasting(results[-1]),
                f"The {job.kind} job of {clients} must give what Runner.perform gives.",
            )
        return results

    def _wait_for(self, running: set[int]) -> None:
        deadline = time.monotonic() + self.patience
        while running:
            require(time.monotonic() < deadline, f"Every job must finish, but {running} did not.")
            for news in self.session.poll(0.5):
                require(
                    news.job in running,
                    f"{news} is about a job that was abandoned, or had already finished.",
                )
                if isinstance(news, Finished):
                    running.remove(news.job)
                else:
                    self.progress.append(news)


def _lasting(result: Result) -> Result:
    """Without what depends on the time and the place."""
    outcomes = (
        structs.replace(each, started=0.0, seconds=0.0, worker=0, problem=each.problem and "some")
        for each in result.outcomes
    )
    return structs.replace(result, outcomes=tuple(outcomes))


def _training(check: _SessionCheck) -> None:
    """More jobs than workers, from two sets of weights at once, as under FedBuff."""
    shared = [check.broadcast(1), check.broadcast(2)]
    blocks: list[list[Any]] = [["a", "b", "c"], ["d", "raises", "poisons", "e"], ["poisons"]]
    blocks += [[Assignment("f", notes={0: b"note"}), Assignment("g", excuse="excused")]]
    blocks *= check.session.capacity
    jobs = [check.job("train", shared[n % 2], *block) for n, block in enumerate(blocks)]
    state = check.compare(jobs)[0].outcomes[0].state
    again = check.job("train", structs.replace(shared[1], round=3), Assignment("a", state))
    check.compare([again])
    require_same(
        [news for news in check.progress if news.job == again.id],
        [Progress(again.id, "a", "train", "visits", 2.0)],
        "Each call of Context.log must be reported once, before its job finishes.",
    )


def _testing(check: _SessionCheck) -> None:
    shared = check.broadcast(4)
    check.compare(
        [check.job("test", shared, "a", "h"), check.job("test", shared, Assignment(None))]
    )


def _asking(check: _SessionCheck) -> None:
    question = Assignment("a", notes={0: b"question"})
    (result,) = check.compare([check.job("ask", Broadcast(round=5, weights={}), question)])
    primed = Assignment("a", memory=result.outcomes[0].memory)
    check.compare([check.job("train", check.broadcast(5), primed)])


def _abandoning(check: _SessionCheck) -> None:
    shared = check.broadcast(6)
    for _ in range(3 * check.session.capacity):
        check.session.submit(check.job("train", shared, *sample.HONEST))
    check.session.poll(0)
    check.session.abandon()
    check.compare([check.job("train", shared, "b") for _ in range(2 * check.session.capacity)])


def _waking(check: _SessionCheck) -> None:
    check.session.poll(0)
    threading.Timer(0.1, check.session.wake).start()
    started = time.monotonic()
    require(not check.session.poll(check.patience), "An idle session must have no news.")
    require(time.monotonic() - started < check.patience, "wake must end a poll.")


def _surviving(check: _SessionCheck, culprit: str) -> None:
    """The culprit fails, and the others of its block count as if it had not been there."""
    shared = check.broadcast(7)
    jobs = [check.job("train", shared, "a", culprit, "b"), check.job("train", shared, "c")]
    check.compare(jobs, [jobs[0].excusing(1, culprit), jobs[1]])
