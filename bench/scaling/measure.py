"""Measuring the model's inputs one by one, and whole rounds to check it against."""

import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from bench.scaling.model import Costs
from fedcore import ClientData, Federation, FLTask, LazyClients, TrainResult, events, federate
from fedcore.executors import InProcess, Processes
from fedcore.ports.executor import Executor, ProtocolConfig, WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast, Job
from fedcore.ports.stage import Total
from fedcore.ports.task import Task
from fedcore.weights.modules import layout_of, weights_of
from fedcore.work import messages
from fedcore.work.runner import Runner
from fedcore.work.sums import Sum

POPULATION = 1_000_000
_ROUNDS = 6
_LARGE = 32 << 20


def _images(client: int) -> ClientData:
    """Fifty random images: their values do not change what training costs."""
    return ClientData(train=TensorDataset(torch.rand(50, 1, 28, 28), torch.randint(10, (50,))))


IMAGES = LazyClients(POPULATION, _images)
_EMPTY = LazyClients(POPULATION, lambda client: ClientData(train=range(1)))


@federate.trainer.pytorch
def _idle(model: nn.Module, data: Dataset[int]) -> TrainResult:
    return TrainResult(loss=0.0)


_IDLE = FLTask.from_trainer_and_tester(_idle)


def round_seconds(
    task: Task, model: nn.Module, clients: LazyClients, cohort: int, executor: Executor
) -> float:
    """The median round of a durable run, without the first two, in which workers start."""
    with tempfile.TemporaryDirectory() as folder:
        federation = Federation(
            task,
            model,
            clients,
            _ROUNDS + 2,
            cohort=cohort,
            executor=executor,
            overlap=False,
            run_dir=folder,
        )
        ends = [event.time for event in federation.run().store.events(events.RoundCompleted)]
    return statistics.median(after - before for before, after in pairwise(ends[1:]))


def client_seconds(task: Task, model: nn.Module, clients: LazyClients, count: int) -> float:
    """One client's turn as a worker runs it, with no engine and no executor."""
    terms = ProtocolConfig(seed=0, rounds=1, layout=layout_of(model))
    runner = Runner(WorkerConfig(terms=terms, task=task, model=model, clients=clients))
    broadcast = Broadcast(round=1, weights=weights_of(model, terms.layout))
    block = tuple(map(Assignment, range(count)))
    job = Job(id=0, kind="train", broadcast=broadcast, assignments=block)
    return _typical(lambda: runner.perform(job)) / len(block)


def leader_costs() -> Costs:
    tiny, large = nn.Linear(1, 1), nn.Linear(_LARGE // 4096, 1024, bias=False)
    per_round = round_seconds(_IDLE, tiny, _EMPTY, 1, InProcess())
    large_round = round_seconds(_IDLE, large, _EMPTY, 1, InProcess())
    commit = large_round - per_round - client_seconds(_IDLE, large, _EMPTY, 1)

    cohort, before = 2000, time.process_time()  # This process's alone: the worker is another.
    round_seconds(_IDLE, tiny, _EMPTY, cohort, Processes(workers=1))
    per_client = (time.process_time() - before) / (cohort * (_ROUNDS + 2))

    block = Total(delta={"weight": large.weight.detach()}, weight=1.0, clients=(0,))
    total, encoded = Sum(), messages.as_tensor(block)
    return Costs(
        per_round=per_round,
        per_client=per_client,
        commit_per_byte=commit / _LARGE,
        fold_per_byte=_typical(lambda: total.add(block)) / _LARGE,
        receive_per_byte=_typical(lambda: messages.decode(encoded.clone(), Total)) / _LARGE,
    )


def _typical(call: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
