"""A round of the `mlp` model on Fashion-MNIST with 4 sites of 50 images, here and in Flower.

Both run as deployed, with a process for each site and another for its trainer, without TLS.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import data_folder, peer_python
from bench.network.stage import median_gap, seconds_a_round, staged
from bench.network.workload import mlp, one_epoch
from bench.sandbox import run_offline
from fedcore import ClientData, Federation, FLTask, TrainResult, events, federate
from fedcore.checkpointing import KeepEvery
from fedcore.data import load
from fedcore.weights import Weights
from fedcore_adapters.http import join

_CLIENTS, _EXAMPLES = 4, 50
_ROUNDS, _FLOWER_ROUNDS = 30, 3


@federate.trainer.pytorch
def train(model: nn.Module, data: TensorDataset) -> TrainResult:
    one_epoch(model, *data.tensors)
    return TrainResult()


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        _deal(folder := Path(name))
        (ours, weights), (theirs, their_weights) = _with_fedcore(folder), _with_flower(folder)
    apart = max(float((weights[name] - t).abs().max()) for name, t in their_weights.items())
    return {
        "fedcore, seconds a round": round(ours, 4),
        "Flower, seconds a round": round(theirs, 2),
        "times as fast": round(theirs / ours, 1),
        "largest difference of weights": apart,
        "target met": theirs >= 3 * ours and apart < 1e-4,
    }


def _deal(folder: Path) -> None:
    (images,) = load(data_folder("fashion-mnist"), clients=1).clients.values()
    for client in range(_CLIENTS):
        share = images.train[client * _EXAMPLES : (client + 1) * _EXAMPLES]
        torch.save([tensor.clone() for tensor in share], folder / f"{client}.pt")


def _with_fedcore(folder: Path) -> tuple[float, Weights]:
    """Seconds a round, and the weights after as many rounds as Flower runs."""
    with staged(_site, [[client] for client in range(_CLIENTS)], folder) as (coordinator, _):
        result = Federation(
            task=FLTask.from_trainer_and_tester(train),
            model=mlp(),
            clients=range(_CLIENTS),
            rounds=_ROUNDS,
            executor=coordinator,
            checkpointing=KeepEvery(_FLOWER_ROUNDS),
        ).run()
    if len(result.store.events(events.UpdateAccepted)) != _CLIENTS * _ROUNDS:
        sys.exit("Some updates were lost, so the rounds cannot be compared.")
    return seconds_a_round(result), result.store.load(_FLOWER_ROUNDS)


def _with_flower(folder: Path) -> tuple[float, Weights]:
    python = peer_python("flower", "flwr[simulation]==1.42.*")
    script = Path(__file__).with_name("with_flower.py")
    run_offline(python, script, folder, _CLIENTS, _FLOWER_ROUNDS)
    ends = json.loads((folder / "ends.json").read_text())
    return median_gap(ends), torch.load(folder / "weights.pt")


def _site(url: str, tokens: dict[int, str], folder: Path) -> None:
    ((client, token),) = tokens.items()
    data = ClientData(train=TensorDataset(*torch.load(folder / f"{client}.pt")))
    task = FLTask.from_trainer_and_tester(train)
    anyio.run(partial(join, url, token=token, task=task, model=mlp(), data=data, patience=120))
