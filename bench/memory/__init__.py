"""Memory over many rounds and for many clients, and the time of policies on a long log."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import hardware, tree_memory
from fedcore import (
    ClientData,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    events,
    executors,
    federate,
)
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.ports.policy import Settings
from fedcore.ports.store import EventStore
from fedcore.schedules import Plateau
from fedcore.stopping import EarlyStopping, TargetMetric, TimeBudget
from fedcore.subscribers import Subscription
from fedcore.windows import MetricWindow


class Phones(Mapping[str, ClientData]):
    """An ordinary lazy mapping, whose names the engine has to list."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (f"phone-{index}" for index in range(self._count))

    def __getitem__(self, name: str) -> ClientData:
        return ClientData(TensorDataset(torch.randn(8, 16)))


@federate.trainer.pytorch
def train(model: nn.Linear, data: TensorDataset) -> TrainResult:
    model.weight.data += 0.01 * data.tensors[0].mean(0)
    return TrainResult(loss=1.0)


@federate.tester.pytorch
def test(model: nn.Linear, data: TensorDataset) -> TestResult:
    return TestResult(loss=model(data.tensors[0]).square().mean())


class Policies:
    """Asks every built-in policy each round, and times them."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._keep = KeepLastN(2) | KeepBest("loss")
        self._plateau = Plateau("server_lr")
        self._stops = EarlyStopping(patience=10**6), TargetMetric("loss", -1), TimeBudget(1e9)

    def stopping(self, round: int, store: EventStore) -> None:
        began = time.thread_time()
        self._keep.checkpointing(round, store)
        self._plateau.adjust(Settings(config={}, cohort=1, server_lr=1.0), round, store)
        for rule in self._stops:
            rule.stopping(round, store)
        self.seconds.append(time.thread_time() - began)


def measure(clients: int, rounds: int) -> tuple[dict[int, int], list[float]]:
    """Bytes in the whole process tree at each quarter of the run, and the policies' times."""
    memory: dict[int, int] = {}
    policies = Policies()

    def config(round: int) -> dict[str, Any]:
        if round % (rounds // 4) == 0:
            memory[round] = tree_memory(psutil.Process())
        return {}

    async def listen(event: events.Event) -> None:
        pass

    with tempfile.TemporaryDirectory() as folder:
        Federation(
            task=FLTask(train, test),
            model=nn.Linear(16, 256),
            clients=Phones(clients),
            rounds=rounds,
            cohort=10,
            config=config,
            test_data=TensorDataset(torch.ones(8, 16)),
            stopping=policies,
            executor=executors.Processes(2),
            subscribers=[listen, Subscription(repr, live=True), MetricWindow("loss", rounds=10)],
            run_dir=folder,
        ).run()
    return memory, policies.seconds


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench memory", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    rounds = parser.parse_args(argv).rounds
    print(hardware())
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        (long, seconds), (few, _), (many, _) = pool.map(
            measure, (1000, 1000, 100_000), (rounds, 40, 40)
        )
    print("round:", ", ".join(f"{round} {size / 2**20:.1f} MiB" for round, size in long.items()))
    print(f"1,000 clients {few[40] / 2**20:.1f} MiB, 100,000 clients {many[40] / 2**20:.1f} MiB")
    early, late = statistics.median(seconds[10:110]), statistics.median(seconds[-100:])
    print(f"policies: {early * 1e6:.0f} µs a round at first, {late * 1e6:.0f} µs at last")
    flat = long[max(long)] < 1.02 * long[min(long)] and many[40] < 1.1 * few[40]
    return int(not flat or late > 1.5 * early)
