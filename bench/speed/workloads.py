"""The work that every runner does. The peers' venvs import this, so it needs only torch."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

CLIENTS = 1000
EXAMPLES = 50
"""Of each client. They come in one order, as pfl takes them, so all runners end up alike."""
BATCH = 10
LR = 0.1


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Callable[[], nn.Module]
    cohort: int
    rounds: int
    trains: bool = True
    """If not, a client changes one number, which shows that its update was averaged."""
    threads_pay: bool = False
    """Whether a lone process is fastest with a thread for each core, rather than with one."""

    def draw(self, round: int) -> list[int]:
        return sorted(random.Random(round).sample(range(CLIENTS), self.cohort))

    def train(self, model: nn.Module, loader: DataLoader[Any], device: torch.device) -> float:
        """The user's own trainer, written as tutorials write it. It returns the mean loss."""
        if not self.trains:
            nudge(model)
            return 0.0
        model.train()
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        total = 0.0
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / len(loader)


def nudge(model: nn.Module) -> None:
    next(model.parameters()).detach()[0, 0] += 1


def _dense(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _cnn() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        *_dense(64 * 12 * 12, 128, 10),
    )


WORKLOADS = {
    "mlp": Workload(model=lambda: _dense(784, 200, 200, 10), cohort=50, rounds=24),
    "cnn": Workload(model=_cnn, cohort=50, rounds=4, threads_pay=True),
    "linear": Workload(model=lambda: _dense(784, 10), cohort=50, rounds=40),
    "noop": Workload(model=lambda: _dense(10, 2), cohort=100, rounds=40, trains=False),
    "big": Workload(
        model=lambda: _dense(*[1000] * 26), cohort=20, rounds=5, trains=False, threads_pay=True
    ),
}
