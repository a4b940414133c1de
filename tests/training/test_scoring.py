"""LocalSGD's metrics are those of the whole split, by scikit-learn's account."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedcore import ClientData
from fedcore.training import LocalSGD, scoring
from tests import small

X = torch.randn(61, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 2] > 1).long().sort().values
"""Sorted, so that most batches have one class alone."""


def run(model, x, y, **task):
    rows = TensorDataset(x, y)
    result = small.federation(
        task=LocalSGD(**task), model=model, clients={0: ClientData(train=rows)}, test_data=rows
    ).run()
    return result, result.model.eval()(x).detach()


def auc(outputs, targets):
    return metrics.roc_auc_score(targets, outputs[:, 1])


@pytest.mark.parametrize("size", [1, 7, 256])
def test_an_auc_and_a_weighted_loss_do_not_depend_on_the_batch_size(size):
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 3.0]))
    result, outputs = run(small.net(), X, Y, loss=loss, metrics={"auc": auc}, test_batch_size=size)
    assert result.warnings == ()
    assert result.metrics["test"] == pytest.approx(
        {
            "loss": loss(outputs, Y).item(),
            "accuracy": metrics.accuracy_score(Y, outputs.argmax(1)),
            "auc": auc(outputs, Y),
        }
    )


def test_one_logit_has_an_accuracy():
    targets = Y.float()[:, None]
    result, outputs = run(nn.Linear(4, 1), X, targets, loss=nn.BCEWithLogitsLoss())
    assert result.metrics["test"]["accuracy"] == metrics.accuracy_score(Y, outputs[:, 0] > 0)


@pytest.mark.parametrize("length", [3, 5], ids=["as long as there are classes", "longer"])
def test_tokens_count_alike_in_any_batch_and_with_classes_last(length):
    def loss(outputs, targets):
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    x = torch.arange(20 * length).view(20, length) % 7
    y = (x % 3).masked_fill(torch.arange(length) > torch.arange(20)[:, None] // 5, -100)
    result, outputs = run(nn.Embedding(7, 3), x, y, loss=loss, test_batch_size=3)
    counted = y >= 0
    assert result.metrics["test"] == pytest.approx(
        {
            "loss": loss(outputs, y).item(),
            "accuracy": metrics.accuracy_score(y[counted], outputs.argmax(2)[counted]),
        }
    )


@pytest.mark.parametrize("fast", [False, True])
def test_cross_entropy_on_floats_that_are_not_probabilities_is_reported(fast):
    def codes(targets):
        clients, model = [(X[:8], targets[:8])] * 12, nn.Linear(4, 4)
        settings = {"clients": clients, "model": model, "rounds": 1, "test_data": None}
        return small.codes(small.federation(task=LocalSGD(fast=fast), **settings).run())

    assert codes(X.softmax(1)) == []
    assert codes(X) == codes((X > 0).float()) == ["loss-mismatch"]


def test_a_loss_that_would_broadcast_is_reported():
    with pytest.warns(UserWarning, match="target size"):
        result, _ = run(nn.Linear(4, 1), X, Y.float(), loss=nn.MSELoss())
    assert small.codes(result) == ["shape-mismatch"]


def test_outputs_that_are_too_large_to_keep_give_a_mean_and_a_warning(monkeypatch):
    monkeypatch.setattr(scoring, "_KEPT_BYTES", 100)
    result, _ = run(small.net(), X, Y, metrics={"rows": lambda o, t: len(t)}, test_batch_size=20)
    assert small.codes(result) == ["metric-approximate"]
    assert result.metrics["test"]["rows"] == pytest.approx((3 * 20 * 20 + 1) / 61)


def test_a_last_batch_of_one_row_trains_through_batch_norm():
    result, _ = run(small.net(), X, Y, batch_size=60)
    assert result.warnings == ()
    assert result.weights["1.num_batches_tracked"] == 3
