"""A small real task, and stand-ins with scripted results, for the engine's tests."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedcore import (
    ClientData,
    Context,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    executors,
    federate,
)


def net(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2)
    return nn.Sequential(*layers)


def rows(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


def clients(count=4):
    return {f"c{i}": ClientData(train=rows(8 + 4 * (i % 5), i), batch_size=4) for i in range(count)}


def sgd(model, data, lr):
    for x, y in data:
        loss = nn.functional.cross_entropy(model(x), y)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= lr * gradient
    return loss.item()


@federate.trainer.pytorch
def train(model: nn.Module, data: DataLoader, context: Context, lr: float = 0.1) -> TrainResult:
    """Draws on every source of variation: dropout, shuffling and the client's own state."""
    context.state["visits"] = visits = context.state.get("visits", 0) + 1
    return TrainResult(loss=sgd(model, data, lr / visits**0.5), metrics={"visits": visits})


@federate.tester.pytorch
def evaluate(model: nn.Module, data: Dataset) -> TestResult:
    x, y = data.tensors
    with torch.no_grad():
        scores = model(x)
    accuracy = (scores.argmax(1) == y).float().mean()
    return TestResult(loss=nn.functional.cross_entropy(scores, y), metrics={"accuracy": accuracy})


def federation(trainer=train, tester=evaluate, **settings):
    defaults = {
        "task": FLTask.from_trainer_and_tester(trainer, tester),
        "model": net(),
        "clients": clients(),
        "rounds": 3,
        "test_data": rows(40, 99) if tester else None,
        "executor": executors.InProcess(),
    }
    return Federation(**defaults | settings)


def scripted(losses, trainer=train, **settings):
    """A federation whose test loss in round r is the mean of the points `losses[r - 1]`."""

    @federate.tester.pytorch
    def tester(model: nn.Module, data: Dataset, context: Context) -> TestResult:
        points = losses[context.round - 1]
        points = points if isinstance(points, list) else [points]
        return TestResult(loss=points[context.client] if context.client < len(points) else None)

    pair = {i: ClientData(train=rows(4), test=rows(1)) for i in range(2)}
    settings = {"rounds": len(losses), "clients": pair, "test_data": None} | settings
    return federation(trainer, tester, **settings)


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[k], right[k]) for k in left)


def codes(result):
    return sorted(each.code for each in result.warnings)


def doing(action):
    """The usual trainer, which first calls `action(model, context)`."""

    @federate.trainer.pytorch
    def trainer(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        action(model, context)
        return train(model, data, context)

    return trainer
