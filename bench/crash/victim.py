"""A small run with every kind of state: the server's, the clients', retention and a schedule."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedcore import (
    ClientData,
    Context,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    events,
    executors,
    federate,
    strategies,
)
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.ports.executor import Executor
from fedcore.schedules import Plateau
from fedcore.stopping import EarlyStopping
from fedcore.stores import Store


@federate.trainer.pytorch
def train(model: nn.Module, data: DataLoader[Any], context: Context, lr: float) -> TrainResult:
    parameters = list(model.parameters())
    momenta = context.state.setdefault("momenta", [torch.zeros_like(p) for p in parameters])
    for x, y in data:
        loss = nn.functional.cross_entropy(model(x), y)
        gradients = torch.autograd.grad(loss, parameters)
        for parameter, momentum, gradient in zip(parameters, momenta, gradients, strict=True):
            parameter.data -= lr * momentum.mul_(0.5).add_(gradient)
    return TrainResult(loss=loss)


@federate.tester.pytorch
def test(model: nn.Module, data: TensorDataset) -> TestResult:
    x, y = data.tensors
    return TestResult(loss=nn.functional.cross_entropy(model(x), y))


def federation(
    rounds: int,
    folder: Path | None,
    executor: Executor | None = None,
    *subscribers: Callable[[Any], None],
) -> Federation:
    torch.manual_seed(0)
    x = torch.randn(11, 32, 16)
    sets = [TensorDataset(rows, (rows[:, 0] * rows[:, 1] > 0).long()) for rows in x]
    layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)
    return Federation(
        task=FLTask(train, test),
        model=nn.Sequential(*layers),
        clients={index: ClientData(rows, batch_size=16) for index, rows in enumerate(sets[1:])},
        rounds=rounds,
        cohort=3,
        strategy=strategies.FedAdam(),
        config={"lr": 0.1},
        schedules=Plateau("lr", factor=0.99, patience=3),
        stopping=EarlyStopping(patience=10**6),
        test_data=sets[0],
        checkpointing=KeepLastN(2) | KeepBest("loss"),
        executor=executor or executors.InProcess(),
        subscribers=subscribers,
        run_dir=folder,
    )


def story(store: Store) -> object:
    """All that must not show that a run was ever broken off."""
    kinds = events.UpdateAccepted, events.RoundCompleted, events.SettingChanged
    facts = [(type(e), e.round, getattr(e, "client", None)) for e in store.events(*kinds)]
    return facts, store.series("loss"), store.series("loss", "train"), store.checkpoints()
