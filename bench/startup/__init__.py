"""What it costs to start workers: at first, in a warm pool, for one more, and after a crash."""

import argparse
import os
import statistics
import time
import warnings
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.machine import hardware, tree_memory
from fedcore import ClientData, Context, Federation, FLTask, TrainResult, events, federate
from fedcore.errors import FedcoreWarning
from fedcore.executors import Processes
from fedcore.training import mlp

_MANY = 8
_MOST = {"warm": 0.3, "further": 0.2, "replacement": 0.2, "memory": 60}


@federate.trainer.pytorch
def train(
    model: nn.Module, data: DataLoader[Any], context: Context, crash_in: int = 0
) -> TrainResult:
    """A tutorial's loop. Its optimizer is what takes a new interpreter longest after torch."""
    if (context.round, context.client) == (crash_in, 0):
        os._exit(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows, labels in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(rows), labels)
        loss.backward()
        optimizer.step()
    return TrainResult(loss=loss.item())


def federation(executor: Processes, rounds: int, **settings: Any) -> Federation:
    rows = (TensorDataset(torch.rand(50, 784), torch.randint(10, (50,))) for _ in range(_MANY))
    clients = {name: ClientData(each, batch_size=10) for name, each in enumerate(rows)}
    model = mlp((784,), 10)
    return Federation(FLTask(train), model, clients, rounds, executor=executor, **settings)


def first_round(executor: Processes) -> float:
    """Seconds from the call of `run` until the first round is committed."""
    ready, began = federation(executor, 1), time.time()
    (done,) = ready.run().store.events(events.RoundCompleted)
    return done.time - began


def replacement(executor: Processes) -> float:
    """How much longer a round takes in which the only worker dies."""
    ready = federation(executor, 4, config={"crash_in": 4})
    with warnings.catch_warnings(action="ignore", category=FedcoreWarning):
        ends = [done.time for done in ready.run().store.events(events.RoundCompleted)]
    return (ends[3] - ends[2]) - (ends[2] - ends[1]) * (_MANY - 1) / _MANY


def memory(executor: Processes) -> float:
    """MiB in all processes, once every worker has trained."""
    sizes = []

    def config(round: int) -> dict[str, Any]:
        sizes.append(tree_memory(psutil.Process()) / 2**20)
        return {}

    store = federation(executor, 3, config=config).run().store
    trained = {update.worker for update in store.events(events.UpdateAccepted, round=2)}
    if len(trained) != executor.workers:
        raise RuntimeError(f"Only {len(trained)} of {executor.workers} workers trained.")
    return sizes[-1]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench startup", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = range(parser.parse_args(argv).repeats)
    print(hardware())
    print(f"first round, without a pool: {first_round(Processes(2)):.2f} s")
    found = {}
    with Processes(2) as pool:
        first_round(pool)
        found["warm"] = statistics.median(first_round(pool) for _ in repeats)
        pool.workers = 1
        found["replacement"] = statistics.median(replacement(pool) for _ in repeats)
        pool.workers = 2
        few = memory(pool)
        pool.workers = _MANY
        many = statistics.median(first_round(pool) for _ in repeats)
        found["memory"] = (memory(pool) - few) / (_MANY - 2)
        # The cores start workers side by side, and each one's own cost is wanted.
        found["further"] = (many - found["warm"]) / (_MANY - 2) * min(_MANY, os.cpu_count() or 1)
    print(f"first round of a later federation in a pool: {found['warm']:.3f} s")
    print(f"a further worker: {found['further']:.3f} s of a core, {found['memory']:.1f} MiB")
    print(f"a replacement: {found['replacement']:.3f} s")
    return int(any(found[name] > most for name, most in _MOST.items()))
