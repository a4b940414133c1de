"""Accuracy against epsilon for four hospitals, with each patient or each hospital hidden.

The data are UCI's Heart Disease files, collected and labelled by Andras Janosi, William
Steinbrunn, Matthias Pfisterer and Robert Detrano.
"""

from argparse import ArgumentParser, Namespace
from statistics import fmean, stdev
from typing import Any

import torch

from bench.machine import data_folder
from fedcore import Federation, executors
from fedcore.data import FederatedData, load
from fedcore.privacy import CentralDP, ExampleDP
from fedcore.training import LocalSGD, linear

ROUNDS, BATCH_SIZE, LR = 10, 32, 0.2
DELTA, CLIP = 1e-5, 1.0
_CLASSES = {"healthy": [0], "ill": [1, 2, 3, 4]}


def accuracy(data: FederatedData, privacy: ExampleDP | CentralDP | None, seed: int) -> float:
    torch.manual_seed(seed)
    result = Federation(
        task=LocalSGD(lr=LR, batch_size=BATCH_SIZE),
        model=linear(data.input_shape, data.outputs),
        clients=data.clients,
        test_data=data.test,
        test_every=ROUNDS,
        rounds=ROUNDS,
        privacy=privacy,
        executor=executors.InProcess(),
        seed=seed,
    ).run()
    assert result.rounds == ROUNDS
    return 100 * result.metrics["test"]["accuracy"]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.25, 0.5, 1, 3, 8])
    parser.add_argument("--seeds", type=int, default=10)


def measure(options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    files = sorted(data_folder("heart-disease").glob("processed.*.data"))
    splits = [load(files, label=14, classes=_CLASSES, seed=seed) for seed in range(options.seeds)]
    rows: list[dict[str, Any]] = []
    print("| Epsilon | `ExampleDP` | `CentralDP` |", "|---" * 3 + "|", sep="\n")
    for epsilon in (*options.epsilons, None):
        cells = []
        for kind in (ExampleDP, CentralDP):
            privacy = kind(epsilon=epsilon, delta=DELTA, clip=CLIP) if epsilon else None
            scores = [accuracy(data, privacy, seed) for seed, data in enumerate(splits)]
            rows.append({"epsilon": epsilon, "mechanism": kind.__name__, "accuracies": scores})
            cells.append(f"{fmean(scores):.1f} ± {stdev(scores):.1f}")
        print(f"| {epsilon or 'no privacy'} | {' | '.join(cells)} |", flush=True)
    return rows, True
