"""How much memory the Shakespeare example's workers spend on weights (Linux only).

When all have trained, each worker adds up its parameters: those on the heap by their size, and
those in a mapped file by the mapping's proportional set size. Over all the workers, that counts a
shared page once and a copied one again.
"""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from msgspec import Struct
from torch import nn
from torch.utils.data import Dataset

from bench.huggingface.examples import example
from fedcore import ClientData, Federation, FLTask, TrainResult, executors, federate
from fedcore.weights import size_of


class Footprint(Struct, frozen=True, kw_only=True):
    base: int
    weights: int
    total: int
    """With libraries and what is left of activations."""


@federate.trainer.huggingface
def _train(model: nn.Module, data: Dataset[Any], lobby: str, workers: int) -> TrainResult:
    example("shakespeare_lora").train(model, data, steps=1, batch_size=1, lr=1e-3)
    places = {parameter.data_ptr(): parameter.nbytes for parameter in model.parameters()}
    _meet(Path(lobby) / "trained", workers)
    sizes = {"weights": 0, "total": 0}
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(bound, 16) for bound in mapping.addr.split("-"))
        sizes["total"] += mapping.pss
        if held := sum(size for address, size in places.items() if start <= address < end):
            sizes["weights"] += mapping.pss if mapping.path.startswith("/") else held
    _meet(Path(lobby) / "measured", workers)
    return TrainResult(metrics=sizes)


def _meet(room: Path, workers: int) -> None:
    room.mkdir(exist_ok=True)
    (room / str(os.getpid())).touch()
    while len(list(room.iterdir())) < workers:
        time.sleep(0.1)


def footprint(data: Path, workers: int) -> Footprint:
    script = example("shakespeare_lora")
    model, roles = script.adapted_model(), script.roles(data / "input.txt", workers, length=16)
    with TemporaryDirectory() as lobby:
        result = Federation(
            task=FLTask.from_trainer_and_tester(_train),
            model=model,
            clients={role: ClientData(train=rows) for role, rows in roles},
            rounds=1,
            config={"lobby": lobby, "workers": workers},
            merge={"weights": "sum", "total": "sum"},
            executor=executors.Processes(workers=workers),
            quorum=workers,
            client_timeout=500,
        ).run()
    sizes = result.metrics["train"]
    base = size_of(p for p in model.parameters() if not p.requires_grad)
    return Footprint(base=base, weights=int(sizes["weights"]), total=int(sizes["total"]))
