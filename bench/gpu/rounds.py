"""Rounds of the speed benchmark's models, on made-up rows, beside a hand-written loop."""

import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from msgspec import Struct
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.gpu import goals
from bench.speed.workloads import BATCH, LR, TOKENS, WORDS, WORKLOADS, Workload
from fedcore import ClientData, Federation, events, executors
from fedcore.ports.policy import SampleRequest
from fedcore.training import LocalSGD
from fedcore.weights import Weights

NAMES = ("mlp", "own", "text", "cnn")
_MOST_DRIFT = 0.05
"""How far apart two runners may end, as a share of the way that the weights came."""


class _Run(NamedTuple):
    ends: list[float]
    weights: Weights
    methods: Sequence[str] = ()

    @property
    def seconds(self) -> float:
        return statistics.median(end - start for start, end in pairwise(self.ends))


class _Cohorts(Struct, frozen=True):
    workload: Workload
    reads_store: ClassVar[bool] = False

    def sample(self, draw: SampleRequest) -> list[int]:
        return self.workload.draw(draw.round)


def compare(device: torch.device, names: Sequence[str], rounds: int, cohort: int) -> bool:
    """Whether the runners ended with the same weights."""
    agreed = True
    for name in names:
        workload = dataclasses.replace(WORKLOADS[name], cohort=cohort, clients=2 * cohort)
        torch.manual_seed(0)
        model, data = workload.model(), _made_up(workload)
        plain = _plain_loop(workload, copy.deepcopy(model).to(device), data, rounds)
        ours = [_federated(workload, model, data, rounds, device, fast) for fast in (False, True)]
        print(f"\n{name}, {cohort} clients (ms a round)")
        for runner, run in zip(("a plain loop", "LocalSGD()", "fast=True"), (plain, *ours)):  # noqa: B905
            print(f"  {runner:32}{1000 * run.seconds:8,.1f}")
        for method in ours[1].methods:
            print(f"  Clients trained {method}.")
        goals.FAST.report(plain.seconds / ours[1].seconds)
        # The plain loop draws its own dropout.
        expected = (ours[0] if workload.draws else plain).weights
        way = _distance(expected, model.state_dict())
        if not (drift := max(_distance(r.weights, expected) for r in ours) / way) <= _MOST_DRIFT:
            print(f"  The runners disagree, by {drift:.0%} of the way that the weights came.")
            agreed = False
    return agreed


def _made_up(workload: Workload) -> list[TensorDataset]:
    rows = workload.starts[-1]
    labels = torch.randint(10, (rows,))
    if workload.data == "banking77":
        inputs = torch.randint(WORDS, (rows, TOKENS))
    else:
        inputs = (torch.rand(10, 1, 28, 28)[labels] + torch.rand(rows, 1, 28, 28)) / 2 - 0.5
    parts = zip(inputs.split(workload.sizes), labels.split(workload.sizes), strict=True)
    return [TensorDataset(*part) for part in parts]


def _plain_loop(
    workload: Workload, model: nn.Module, data: list[TensorDataset], rounds: int
) -> _Run:
    local, loaders = model.state_dict(), [DataLoader(each, BATCH) for each in data]
    weights, ends = {name: tensor.clone() for name, tensor in local.items()}, []
    device = next(model.parameters()).device
    for round in range(1, rounds + 1):
        sums = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for client in (cohort := workload.draw(round)):
            for name, tensor in local.items():
                tensor.copy_(weights[name])
            workload.train(model, loaders[client], device)
            for name, tensor in local.items():
                sums[name].add_(tensor, alpha=workload.sizes[client])
        rows = sum(workload.sizes[client] for client in cohort)
        weights = {name: total.div_(rows) for name, total in sums.items()}
        torch.get_device_module(device).synchronize(device)
        ends.append(time.time())
    return _Run(ends, weights)


def _federated(
    workload: Workload,
    model: nn.Module,
    data: list[TensorDataset],
    rounds: int,
    device: torch.device,
    fast: bool,
) -> _Run:
    result = Federation(
        LocalSGD(lr=LR, batch_size=BATCH, shuffle=False, fast=fast),
        model,
        {client: ClientData(train=rows) for client, rows in enumerate(data)},
        rounds,
        cohort=workload.cohort,
        sampler=_Cohorts(workload),
        executor=executors.InProcess(),
        device=device,
    ).run()
    ends = [event.time for event in result.store.events(events.RoundCompleted)]
    methods = sorted({event.method for event in result.store.events(events.MethodChosen)})
    return _Run(ends, dict(result.weights), methods)


def _distance(left: Weights, right: Weights) -> float:
    return math.hypot(*(float(t.cpu().dist(right[name].cpu())) for name, t in left.items()))
