"""Accuracy against epsilon, on Fashion-MNIST with 1,000 clients."""

import statistics
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from torch import nn

from bench.machine import data_folder
from fedcore import Federation, executors
from fedcore.data import FederatedData, load
from fedcore.events import PrivacySpent
from fedcore.privacy import CentralDP
from fedcore.training import LocalSGD

CLIENTS, COHORT, ROUNDS = 1000, 100, 100
DELTA, CLIP = 1e-6, 0.4


def train(data: FederatedData, epsilon: float | None, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    # Each image is standardized by itself: statistics of the whole set would not be private.
    model = nn.Sequential(
        nn.Flatten(), nn.LayerNorm(784, elementwise_affine=False), nn.Linear(784, 10)
    )
    key = f"a benchmark has no secrets {seed}"
    result = Federation(
        task=LocalSGD(lr=0.05, batch_size=20),
        model=model,
        clients=data.clients,
        test_data=data.test,
        test_every=ROUNDS,
        rounds=ROUNDS,
        cohort=COHORT,
        privacy=CentralDP(epsilon=epsilon, delta=DELTA, clip=CLIP, key=key) if epsilon else None,
        executor=executors.InProcess(),
        seed=seed,
    ).run()
    spent = result.store.last(PrivacySpent)
    return {
        "budget": epsilon,
        "seed": seed,
        "epsilon": spent and spent.epsilon,
        "noise_multiplier": spent and spent.details["noise_multiplier"],
        "accuracy": result.store.find_metric("accuracy", ROUNDS),
    }


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.5, 1, 2, 4, 8])
    parser.add_argument("--seeds", type=int, default=2)


def measure(options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    data = load(data_folder("fashion-mnist"), clients=CLIENTS)
    rows = []
    print("| Epsilon | Noise multiplier | Accuracy | Range |", "|---" * 4 + "|", sep="\n")
    for epsilon in (*options.epsilons, None):
        runs = [train(data, epsilon, seed) for seed in range(options.seeds)]
        scores = [100 * run["accuracy"] for run in runs]
        print(
            f"| {epsilon or 'no privacy'} | {runs[0]['noise_multiplier'] or 0:.2f} "
            f"| {statistics.mean(scores):.1f}% | {min(scores):.1f} to {max(scores):.1f} |",
            flush=True,
        )
        rows += runs
    return rows, all(row["epsilon"] <= row["budget"] for row in rows if row["budget"])
