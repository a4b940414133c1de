"""The small regression problem that the suites federate. Workers import it from here."""

import math
import os
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.results import TestResult, TrainResult
from fedcore.tasks import FLTask, federate
from fedcore.weights.torch_private import optimizers_are_watched

HONEST = ("a", "b", "c", "d", "e", "f", "g", "h")


def model() -> nn.Module:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))


def rows(count: int) -> TensorDataset:
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs[:, :1] - 2 * inputs[:, 1:2])


def clients(*names: str) -> dict[str, ClientData]:
    """A client called "raises", "poisons", "dies" or "hangs" does so whenever it trains."""
    return {name: ClientData(train=rows(6 + n), val=rows(3 + n)) for n, name in enumerate(names)}


@federate.trainer.pytorch
def train(model: nn.Module, data: Dataset[Any], context: Context, lr: float = 0.05) -> TrainResult:
    if context.client == "raises":
        raise ValueError("this client raises")
    if context.client == "dies":
        os._exit(1)
    if context.client == "hangs":
        time.sleep(600)
    visits = context.state["visits"] = context.state.get("visits", 0) + 1
    for _ in range(2):
        model.zero_grad()
        loss = _loss(model, data)
        (loss * math.nan if context.client == "poisons" else loss).backward()
        _step(model, lr)
    context.log("visits", visits)
    return TrainResult(loss=loss.item(), metrics={"visits": visits})


def _step(model: nn.Module, lr: float) -> None:
    """A process's first torch optimizer costs seconds, so use one only if a stage watches it."""
    if optimizers_are_watched():
        torch.optim.SGD(model.parameters(), lr=lr).step()
        return
    for parameter in model.parameters():
        assert parameter.grad is not None
        parameter.data.sub_(parameter.grad, alpha=lr)


@federate.tester.pytorch
def test(model: nn.Module, data: Dataset[Any]) -> TestResult:
    return TestResult(loss=_loss(model, data).item())


def _loss(model: nn.Module, data: Any) -> torch.Tensor:
    inputs, targets = data.tensors
    return nn.functional.mse_loss(model(inputs), targets)


def task() -> FLTask:
    return FLTask.from_trainer_and_tester(train, test)
