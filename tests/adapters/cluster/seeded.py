"""The one seeded federation that must give the same bytes everywhere."""

import time
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import Context, Federation, FLTask, TestResult, TrainResult, federate
from fedcore.data import Dirichlet, load
from fedcore.executors import InProcess
from fedcore.strategies import FedAvgM
from fedcore.weights import weights_sha256

ROUNDS = 6
COHORT = 12


def federation(interlude=lambda context: None, **settings):
    """Shuffling, dropout, and state on both clients and server, so that a slip shows.

    `interlude` is called as each client starts.
    """

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context, lr: float) -> TrainResult:
        interlude(context)
        visits = context.state["visits"] = context.state.get("visits", 0) + 1
        for inputs, labels in data:
            model.zero_grad()
            (loss := nn.functional.cross_entropy(model(inputs), labels)).backward()
            for parameter in model.parameters():
                parameter.data -= lr / visits**0.5 * parameter.grad
        context.log("visits", visits)
        return TrainResult(loss=loss.item())

    @federate.tester.pytorch
    def test(model: nn.Module, data: Dataset) -> TestResult:
        inputs, labels = data.tensors
        return TestResult(metrics={"accuracy": (model(inputs).argmax(1) == labels).float().mean()})

    digits = load(clients=20, partition=Dirichlet(alpha=1.0))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = [nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)]
    return Federation(
        task=FLTask.from_trainer_and_tester(train, test),
        model=nn.Sequential(*layers),
        clients=digits.clients,
        test_data=digits.test,
        rounds=ROUNDS,
        cohort=COHORT,
        strategy=FedAvgM(),
        seed=11,
        **{"config": {"lr": 0.5}, **settings},
    )


@cache
def expected_sha256():
    return weights_sha256(federation(executor=InProcess()).run().weights)


def trap(marker, is_victim, spring, round=3):
    """An interlude that holds the round open until a victim, once, calls `spring` in mid-round."""

    def interlude(context):
        if context.round == round and not Path(marker).exists():
            if is_victim():
                Path(marker).touch()
                spring()
            while not Path(marker).exists():
                time.sleep(0.05)

    return interlude
