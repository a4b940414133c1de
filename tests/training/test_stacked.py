import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedcore import ClientData, events, strategies
from fedcore.training import LocalSGD, local_sgd, mlp
from tests import small


def clients():
    shared = small.rows(100)
    found = {i: ClientData(small.rows(12 if i % 2 else 7, i)) for i in range(8)}
    found[8] = ClientData(Subset(shared, range(-12, 0)))
    found[9] = ClientData(DataLoader(small.rows(12), 3))
    return found | {10: ClientData(small.rows(5))}


def both(monkeypatch, model, data, task=None, **settings):
    """The run one by one and the run together, and how many clients the second really stacked."""
    stacked, original = [], local_sgd.train_stacked

    def counting(*arguments, **options):
        trained = original(*arguments, **options)
        stacked.extend(filter(None, trained))
        return trained

    monkeypatch.setattr(local_sgd, "train_stacked", counting)
    tasks = [LocalSGD(batch_size=5, together=together, **task or {}) for together in (1, 20)]
    runs = [
        small.federation(task=t, model=model, clients=data, rounds=2, **settings).run()
        for t in tasks
    ]
    torch.testing.assert_close(runs[1].weights, runs[0].weights)
    assert runs[1].metrics["train"] == pytest.approx(runs[0].metrics["train"], rel=1e-5)
    return runs[1], len(stacked) // 2


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (mlp((4,), 2, hidden=(6,)), {"epochs": 2, "momentum": 0.5, "weight_decay": 0.01}),
        (mlp((4,), 2, hidden=()), {"shuffle": False}),
        (
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.LayerNorm(6), nn.Linear(6, 2)),
            {"epochs": 2},
        ),
    ],
)
def test_clients_take_the_steps_that_they_would_alone(monkeypatch, model, task):
    assert both(monkeypatch, model, clients(), task)[1] == 9


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (small.net(), {}),
        (nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), {}),
        (nn.Linear(4, 2), {"strategy": strategies.FedProx(1)}),
    ],
)
def test_what_cannot_be_stacked_is_trained_alone(monkeypatch, model, settings):
    assert both(monkeypatch, model, clients(), **settings)[1] == 0


@pytest.mark.parametrize(
    ("x", "y", "kind"),
    [(math.nan, 0, events.UpdateRejected), (0.0, 99, events.ClientFailed)],
)
def test_a_bad_client_in_a_stack_costs_one_update(monkeypatch, x, y, kind):
    data = clients() | {3: ClientData(TensorDataset(torch.full((12, 4), x), torch.full((12,), y)))}
    result, _ = both(monkeypatch, mlp((4,), 2, hidden=()), data)
    assert {event.client for event in result.store.events(kind)} == {3}
