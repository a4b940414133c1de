"""One model of several GiB goes to a site, and comes back changed, bit for bit as expected."""

import time
from functools import partial
from typing import Any

import anyio
import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from bench.network.stage import peak_gib, staged
from fedcore import ClientData, Federation, FLTask, TrainResult, events, executors, federate
from fedcore.weights import weights_sha256
from fedcore_adapters.http import join

_TENSORS = 20
_MOST_MODELS = 2.5
"""The coordinator's peak, with the model that it was given."""


@federate.trainer.pytorch
def train(model: nn.Module, data: Dataset[Any]) -> TrainResult:
    """New noise in every value, so that no difference is small."""
    _fill(model, seed=2)
    return TrainResult(loss=0.0)


def measure(gib: float) -> dict[str, Any]:
    idle = peak_gib()
    model, task = _model(gib), FLTask.from_trainer_and_tester(train)
    _fill(model, seed=1)
    with staged(_site, [[0]], gib) as (coordinator, (site,)):
        began = time.monotonic()
        result = Federation(
            task=task, model=model, clients=[0], rounds=1, executor=coordinator
        ).run()
        site_peak, site_has_it = site.result()
        seconds = time.monotonic() - began
    (update,) = result.store.events(events.UpdateAccepted)
    _fill(model, seed=2)
    exact = all(torch.equal(result.weights[name], p) for name, p in model.named_parameters())
    models = (peak_gib() - idle) / gib
    return {
        "model GiB": round(sum(p.nbytes for p in model.parameters()) / 2**30, 2),
        "exact at the coordinator": exact,
        "the site has the final weights": site_has_it == result.weights_sha256,
        "seconds down and up": round(update.seconds, 1),
        "seconds in all": round(seconds, 1),
        "upload GiB": round(update.bytes / 2**30, 2),
        "coordinator's peak GiB": peak_gib(),
        "of it above idle, in models": round(models, 2),
        "site's peak GiB": site_peak,
        "target met": exact and site_has_it == result.weights_sha256 and models <= _MOST_MODELS,
    }


def _model(gib: float) -> nn.Module:
    """All zeros, so that a site has to fetch every byte of the coordinator's."""
    size = int(gib * 2**30) // 4 // _TENSORS
    return nn.ParameterList(torch.from_numpy(np.zeros(size, np.float32)) for _ in range(_TENSORS))


def _fill(model: nn.Module, seed: int) -> None:
    """Whole numbers of 24 bits keep the server's sums exact, and shrink no better than weights."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.random_(-(2**23), 2**23, generator=generator)


def _site(url: str, tokens: dict[int, str], gib: float) -> tuple[float, str]:
    site = partial(
        join,
        token=tokens[0],
        task=FLTask.from_trainer_and_tester(train),
        model=_model(gib),
        data=ClientData(train=TensorDataset(torch.zeros(1))),
        executor=executors.InProcess(),
        patience=120,
    )
    part = anyio.run(site, url)
    return peak_gib(), weights_sha256(part.weights or {})
