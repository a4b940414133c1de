"""ExampleDP on the network and settings of Opacus's MNIST example, against its published figure."""

import statistics
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import data_folder
from fedcore import ClientData, Federation, executors
from fedcore.data import load
from fedcore.events import PrivacySpent
from fedcore.privacy import ExampleDP
from fedcore.training import LocalSGD

PUBLISHED = 94.63
EPOCHS, BATCH_SIZE, LR = 15, 240, 0.25
NOISE, CLIP, DELTA = 1.3, 1.5, 1e-5


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def train(rows: TensorDataset, test: TensorDataset, seed: int) -> dict[str, Any]:
    """One site, and one epoch in each round. The noise is fresh whatever the seed."""
    torch.manual_seed(seed)
    result = Federation(
        task=LocalSGD(lr=LR, batch_size=BATCH_SIZE),
        model=network(),
        clients={"site": ClientData(train=rows)},
        test_data=test,
        test_every=EPOCHS,
        rounds=EPOCHS,
        privacy=ExampleDP(noise_multiplier=NOISE, clip=CLIP, delta=DELTA),
        executor=executors.InProcess(),
        seed=seed,
    ).run()
    spent = result.store.last(PrivacySpent)
    assert spent is not None
    accuracy = 100 * result.metrics["test"]["accuracy"]
    print(f"seed {seed}: {accuracy:.2f}% at epsilon {spent.epsilon:.3f}", flush=True)
    return {"seed": seed, "epsilon": spent.epsilon, "accuracy": accuracy}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)


def measure(options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    data = load(data_folder("mnist"), clients=1)
    (client,) = data.clients.values()
    assert data.test is not None
    pixels = client.train[:][0]
    rows, test = (
        TensorDataset((x.view(-1, 1, 28, 28) - pixels.mean()) / pixels.std(), y)
        for x, y in (client.train[:], data.test[:])
    )
    assert (len(rows), len(test)) == (60_000, 10_000)
    runs = [train(rows, test, seed) for seed in range(options.seeds)]
    mean = statistics.mean(run["accuracy"] for run in runs)
    print(f"mean {mean:.2f}%; Opacus publishes {PUBLISHED}%")
    return runs, abs(mean - PUBLISHED) <= 1
