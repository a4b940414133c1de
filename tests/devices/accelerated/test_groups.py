"""`LocalSGD(fast=True)` on the device, held to the plain path there."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, compression, strategies
from fedcore.training.groups import group, rule
from tests.devices.accelerated import DEVICE
from tests.training.group_models import Mean, random_case
from tests.training.test_groups import both, methods, seeded


@pytest.fixture
def devices_of_groups(monkeypatch):
    """Where the batches of groups were, other than those of trials."""
    found, step = set(), group.Group._step

    def watched(self, which, batch):
        found.update(() if self._trial else (str(part.device) for part in batch))
        return step(self, which, batch)

    monkeypatch.setattr(group.Group, "_step", watched)
    return found


def unequal(inputs, count=20):
    def client(rows):
        return ClientData(TensorDataset(inputs(rows), torch.randint(2, (rows,))))

    return seeded(lambda: {n: client(7 + 3 * n % 8) for n in range(count)})


@pytest.mark.parametrize(
    ("build", "inputs", "told"),
    [
        (
            lambda: nn.Sequential(nn.Linear(2000, 500), nn.Dropout(), nn.Linear(500, 2)),
            lambda rows: torch.randn(rows, 2000) / 40,
            "in groups, with factors for 0.weight and",
        ),
        (
            lambda: nn.Sequential(
                nn.Embedding(20_000, 16), Mean(), nn.Dropout(0.3, inplace=True), nn.Linear(16, 2)
            ),
            lambda rows: torch.randint(20_000, (rows, 5)),
            "in groups, with factors for 0.weight and",
        ),
        (
            lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Dropout(), nn.Linear(12, 2)),
            lambda rows: torch.randn(rows, 1, 4, 4),
            "in groups, with copies",
        ),
    ],
    ids=["linear", "embedding", "convolution"],
)
def test_unequal_clients_with_dropout_train_in_groups(
    device, devices_of_groups, build, inputs, told
):
    settings = {"block_size": 20, "device": device, "rounds": 1}
    fast = both(seeded(build), unequal(inputs), {"batch_size": 5}, 1e-4, **settings)
    assert told in methods(fast)
    assert "one by one" not in methods(fast)
    assert devices_of_groups == {device}


@pytest.mark.parametrize("seed", range(6))
def test_random_models_take_the_steps_that_each_client_would_alone(
    monkeypatch, devices_of_groups, seed
):
    model, clients, task = random_case(seed)
    rng = random.Random(seed)

    def choices(rows, given):
        yield rule.Choice(list(rows), [n for n in given.usage.factorable if rng.random() < 0.75])

    monkeypatch.setattr(rule, "choices", choices)
    stages = [
        {},
        {"strategy": strategies.FedProx(0.5)},
        {"strategy": strategies.Median()},
        {"compression": compression.TopK(0.99)},
    ][seed % 4]
    fast = both(model, clients, task, 1e-8, block_size=len(clients), device=DEVICE, **stages)
    assert "one by one" not in methods(fast)
    assert devices_of_groups == {DEVICE}
