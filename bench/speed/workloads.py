"""The work that every runner does. The peers' venvs import this, so it needs only torch."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

EXAMPLES = 50
"""Of a client, on average. They come in one order, as pfl takes them, so all runners end alike."""
WORDS, TOKENS = 20_000, 32
BATCH = 10
LR = 0.1


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Callable[[], nn.Module]
    cohort: int
    rounds: int
    clients: int = 1000
    data: Literal["fashion-mnist", "banking77"] = "fashion-mnist"
    spread: float = 0.0
    """The deviation of the logarithm of a client's rows."""
    draws: bool = False
    """It has dropout, which each runner draws in its own way."""
    trains: bool = True
    """If not, a client changes one number, which shows that its update was averaged."""
    threads_pay: bool = False
    """Whether a lone process is fastest with a thread for each core, rather than with one."""

    @cached_property
    def sizes(self) -> list[int]:
        rng, center = random.Random(0), math.log(EXAMPLES) - self.spread**2 / 2
        return [max(1, round(rng.lognormvariate(center, self.spread))) for _ in range(self.clients)]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    def draw(self, round: int) -> list[int]:
        return sorted(random.Random(round).sample(range(self.clients), self.cohort))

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


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Linear(784, 200), nn.LayerNorm(200)
        self.second, self.dropout = nn.Linear(200, 200), nn.Dropout(0.1)
        self.last = nn.Linear(200, 10)

    def forward(self, images: Tensor) -> Any:
        hidden = nn.functional.gelu(self.norm(self.first(images.flatten(1))))
        return self.last(hidden + self.dropout(nn.functional.gelu(self.second(hidden))))


class _MeanOfWords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.last = nn.Embedding(WORDS, 128), nn.Linear(128, 77)

    def forward(self, words: Tensor) -> Any:
        return self.last(self.table(words).mean(1))


WORKLOADS = {
    "mlp": Workload(model=lambda: _dense(784, 200, 200, 10), cohort=50, rounds=24),
    "own": Workload(model=_Residual, cohort=50, rounds=24, spread=1.0, draws=True),
    "text": Workload(model=_MeanOfWords, cohort=50, rounds=8, clients=200, data="banking77"),
    "cnn": Workload(model=_cnn, cohort=50, rounds=4, threads_pay=True),
    "linear": Workload(model=lambda: _dense(784, 10), cohort=50, rounds=40),
    "noop": Workload(model=lambda: _dense(10, 2), cohort=100, rounds=40, trains=False),
    "big": Workload(
        model=lambda: _dense(*[1000] * 26), cohort=20, rounds=5, trains=False, threads_pay=True
    ),
}
