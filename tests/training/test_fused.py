import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, strategies
from fedcore.training import LocalSGD, dense
from tests import small


def tail(width):
    return nn.Flatten(), nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 2)


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.AdaptiveAvgPool2d((1, 3)), *tail(6))
    model[3] = model[0]
    model[5] = nn.Linear(6, 2)
    return model


def dense_only():
    return nn.Sequential(*tail(72))


def convolving():
    front = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(*front, *tail(12))


@pytest.mark.parametrize(
    ("build", "task", "settings", "fused"),
    [
        (dense_only, {"weight_decay": 0.1, "epochs": 2}, {}, {True}),
        (convolving, {}, {}, {True}),
        (convolving, {"channels_last": True}, {}, {True}),
        (lambda: nn.Sequential(nn.MaxPool2d(2), *tail(18)), {}, {}, {True}),
        (convolving, {"momentum": 0.5}, {}, {False}),
        (convolving, {"max_grad_norm": 0.1}, {}, {False}),
        (convolving, {}, {"strategy": strategies.FedProx(1)}, {False}),
        (tied, {}, {}, set()),
    ],
)
def test_fusing_changes_only_the_rounding(monkeypatch, build, task, settings, fused):
    torch.manual_seed(0)
    clients = {
        i: ClientData(TensorDataset(torch.randn(20, 2, 6, 6), torch.arange(20) % 2)) for i in (0, 1)
    }
    settings = {"model": build(), "clients": clients, "test_data": None, "rounds": 2} | settings
    plain = small.federation(task=LocalSGD(**task), **settings).run()

    seen, descend = set(), dense.DenseClassifier._descend

    def watched(self, *arguments, **options):
        grad = descend(self, *arguments, **options)
        seen.add(self._layers[0][0].grad is None)
        return grad

    monkeypatch.setattr(dense.DenseClassifier, "_descend", watched)
    result = small.federation(task=LocalSGD(fused=True, **task), **settings).run()
    torch.testing.assert_close(result.weights, plain.weights)
    assert result.metrics["train"] == pytest.approx(plain.metrics["train"], rel=1e-5)
    assert seen == fused
