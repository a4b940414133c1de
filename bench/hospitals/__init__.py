"""Four hospitals predict heart disease: each alone, federated, and with their rows pooled.

The data are UCI's Heart Disease files, collected and labelled by Andras Janosi, William
Steinbrunn, Matthias Pfisterer and Robert Detrano.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import RESULTS, data_folder, hardware
from fedcore import ClientData, Federation, executors
from fedcore.data import FederatedData, load
from fedcore.training import LocalSGD, linear

_ALL = "all"
_CLASSES = {"healthy": [0], "ill": [1, 2, 3, 4]}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench hospitals", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--sites", action="store_true", help="compare real sites with a simulation")
    options = parser.parse_args(argv)
    if options.seeds < 2:
        parser.error("a spread needs at least 2 seeds")
    files = sorted(data_folder("heart-disease").glob("processed.*.data"))
    if options.sites:
        from bench.hospitals import sites  # It needs the http extra.

        return sites.main(files, options.seeds, options.rounds)

    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(options.seeds):
        for trained_on, accuracies in compare(files, options.rounds, seed).items():
            for tested_on, accuracy in accuracies.items():
                scores[trained_on][tested_on].append(accuracy)

    print(_table(scores))
    print(f"\nTest accuracy in %: mean ± standard deviation of {options.seeds} seeds.")
    print(hardware())
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "hospitals.json").write_text(json.dumps(scores, indent=2))
    return 0


def compare(files: list[Path], rounds: int, seed: int) -> dict[str, dict[str, float]]:
    """Each way of training, with its accuracy on each hospital's test rows and on all."""
    data = load(files, label=14, classes=_CLASSES, seed=seed)
    sides = zip(*(client.train.tensors for client in data.clients.values()), strict=True)
    everyone = ClientData(train=TensorDataset(*map(torch.cat, sides)))
    groups: dict[str, Mapping[str, ClientData]] = {
        **{f"{name} alone": {name: client} for name, client in data.clients.items()},
        "federated": data.clients,
        "pooled": {_ALL: everyone},
    }
    assert data.test is not None
    tests = {**data.client_tests, _ALL: data.test}
    models = {name: _train(data, clients, rounds, seed) for name, clients in groups.items()}
    return {
        name: {site: _accuracy(model, rows) for site, rows in tests.items()}
        for name, model in models.items()
    }


def _train(
    data: FederatedData, clients: Mapping[str, ClientData], rounds: int, seed: int
) -> nn.Module:
    # With one client, a round of FedAvg is one epoch of plain SGD.
    torch.manual_seed(seed)
    federation = Federation(
        task=LocalSGD(lr=0.03),
        model=linear(data.input_shape, data.outputs),
        clients=clients,
        rounds=rounds,
        executor=executors.InProcess(),
        seed=seed,
    )
    model: nn.Module = federation.run().model
    return model


def _accuracy(model: nn.Module, rows: TensorDataset) -> float:
    x, y = rows.tensors
    with torch.no_grad():
        return 100 * float((model(x).argmax(dim=1) == y).double().mean())


def _table(scores: Mapping[str, Mapping[str, list[float]]]) -> str:
    sites = list(scores["pooled"])
    rows = [["Trained on", *sites], ["---"] * (len(sites) + 1)]
    for name, by_site in scores.items():
        rows.append([name, *(f"{fmean(s):.1f} ± {stdev(s):.1f}" for s in by_site.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
