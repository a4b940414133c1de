"""Checks fedcore's strategies against Flower's and pfl's, each installed in a venv of its own.

All three fit the same linear model to the same clients in float64, by full-batch steps, so that
nothing is random and the final weights must agree to rounding.

Where a peer departs from a paper, fedcore follows the paper, and the check bridges the gap:

- Flower's adaptive optimizers start `v` at 0, not `tau ** 2`, so the check sets Flower's `v`.
- Flower's FedAdam corrects the rate for bias, so fedcore gets the same factor as a schedule.
- Flower's Multi-Krum weighs the chosen updates by their examples, so its clients have one size.
- pfl's SCAFFOLD keeps control variates of the opposite sign, so its local step swaps `c` and `c_i`.

Neither peer has FedNova or FedBuff. `tests/strategies` checks those on cases worked out by hand.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct, structs
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import peer_python
from fedcore import ClientData, Federation, executors
from fedcore import strategies as s
from fedcore.ports.policy import Settings
from fedcore.ports.store import EventStore
from fedcore.training import LocalSGD

TOLERANCE = 1e-5
"""pfl keeps some sums in float32."""

_REQUIREMENTS = {"flower": "flwr[simulation]==1.42.*", "pfl": "pfl==0.6.*"}
_ROUNDS, _STEPS, _LR, _INPUTS = 6, 4, 0.05, 5
_EVEN, _UNEVEN = (12,) * 10, tuple(range(6, 26, 2))


class Check(Struct, frozen=True):
    peer: str
    theirs: str
    settings: dict[str, Any]
    ours: s.Strategy
    sizes: tuple[int, ...] = _UNEVEN
    """Even where one side weighs clients by their examples and the other does not."""
    schedules: tuple[Any, ...] = ()


class FlowerBiasCorrection:
    """Flower scales FedAdam's rate as Kingma and Ba do, one step ahead; Reddi et al. do not."""

    def adjust(self, settings: Settings, round: int, store: EventStore) -> Settings:
        factor = (1 - 0.99 ** (round + 1)) ** 0.5 / (1 - 0.9 ** (round + 1))
        return structs.replace(settings, server_lr=settings.server_lr * factor)


_ADAM: dict[str, Any] = {"server_lr": 0.1, "tau": 0.01}
_FLOWER_ADAM = {"eta": 0.1, "tau": 0.01}
CHECKS = [
    Check("flower", "FedAvg", {}, s.FedAvg()),
    Check(
        "flower",
        "FedAvgM",
        {"server_learning_rate": 0.7, "server_momentum": 0.9},
        s.FedAvgM(momentum=0.9, server_lr=0.7),
    ),
    Check(
        "flower",
        "FedAdam",
        _FLOWER_ADAM,
        s.FedAdam(beta1=0.9, **_ADAM),
        schedules=(FlowerBiasCorrection(),),
    ),
    Check("flower", "FedYogi", _FLOWER_ADAM, s.FedYogi(beta1=0.9, **_ADAM)),
    Check("flower", "FedAdagrad", _FLOWER_ADAM, s.FedAdagrad(**_ADAM)),
    Check("flower", "FedMedian", {}, s.Median()),
    Check("flower", "FedTrimmedAvg", {"beta": 0.2}, s.TrimmedMean(0.2)),
    Check("flower", "Krum", {"num_malicious_nodes": 2}, s.Krum(2)),
    Check(
        "flower",
        "MultiKrum",
        {"num_malicious_nodes": 2, "num_nodes_to_select": 5},
        s.MultiKrum(2, keep=5),
        _EVEN,
    ),
    Check("pfl", "FedAvg", {}, s.FedAvg()),
    Check("pfl", "FedAvg", {"momentum": 0.9}, s.FedAvgM(momentum=0.9)),
    Check("pfl", "FedProx", {"mu": 0.8}, s.FedProx(0.8)),
    Check("pfl", "SCAFFOLD", {}, s.Scaffold(), _EVEN),
]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench oracles", description=__doc__)
    parser.parse_args(argv)
    print("| Peer | Theirs | Ours | Largest difference | From FedAvg |\n|" + " --- |" * 5)
    agreed = True
    for peer in _REQUIREMENTS:
        checks = [check for check in CHECKS if check.peer == peer]
        for check, theirs in zip(checks, _ask(peer, checks), strict=True):
            difference = np.abs(_fit(check) - theirs).max()
            # Agreement would say little if the strategy made no difference on this problem.
            plain = structs.replace(check, ours=s.FedAvg(), schedules=())
            effect = np.abs(_fit(plain) - theirs).max()
            agreed &= bool(difference <= TOLERANCE)
            ours = type(check.ours).__name__
            print(f"| {peer} | {check.theirs} | {ours} | {difference:.0e} | {effect:.0e} |")
    print("All agree." if agreed else f"Some differ by more than {TOLERANCE}.")
    return 0 if agreed else 1


def _clients(sizes: tuple[int, ...]) -> list[tuple[Any, Any]]:
    """Each client has inputs of its own scale, and a best model of its own."""
    generator = np.random.default_rng(0)
    inputs = [generator.normal(0, generator.uniform(0.5, 1.5), (n, _INPUTS)) for n in sizes]
    return [(x, x @ generator.normal(1, 1, (_INPUTS, 1))) for x in inputs]


def _fit(check: Check) -> Any:
    model = nn.Linear(_INPUTS, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    federation = Federation(
        task=LocalSGD(nn.MSELoss(), lr=_LR, epochs=_STEPS, batch_size=max(check.sizes)),
        model=model,
        clients={
            name: ClientData(train=TensorDataset(torch.tensor(x), torch.tensor(y)))
            for name, (x, y) in enumerate(_clients(check.sizes))
        },
        rounds=_ROUNDS,
        strategy=check.ours,
        schedules=check.schedules,
        executor=executors.InProcess(),
    )
    return federation.run().weights["weight"].numpy().ravel()


def _ask(peer: str, checks: list[Check]) -> Any:
    """The peer's final weights for each check."""
    cases = [
        {
            "strategy": check.theirs,
            "settings": check.settings,
            "clients": [(x.tolist(), y.tolist()) for x, y in _clients(check.sizes)],
            "rounds": _ROUNDS,
            "steps": _STEPS,
            "lr": _LR,
        }
        for check in checks
    ]
    done = subprocess.run(
        [peer_python(peer, _REQUIREMENTS[peer]), Path(__file__).with_name(f"with_{peer}.py")],
        input=json.dumps(cases),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"},
    )
    return json.loads(done.stdout.splitlines()[-1])
