import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, Federation
from fedcore.errors import InvalidInput
from fedcore.events import RunStarted, UpdateRejected
from fedcore.executors import InProcess
from fedcore.strategies import FedAvg, FedBN, FedPer, KeepLocal
from fedcore.training import LocalSGD
from tests.strategies.toys import Bowl, run, shift


def network():
    body = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False))
    return nn.ModuleDict({"body": body, "head": nn.Linear(1, 1), "head2": nn.Linear(1, 1, False)})


def idle(model, bowl, context):
    pass


NORM = {"body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"}


@pytest.mark.parametrize(
    ("strategy", "local"),
    [
        (KeepLocal("head"), {"head.weight", "head.bias"}),
        (KeepLocal(["*.bias", "head2.weight"]), {"body.0.bias", "head.bias", "head2.weight"}),
        (FedPer(), {"head2.weight"}),
        (FedPer(2), {"head.weight", "head.bias", "head2.weight"}),
        (FedBN(), NORM),
        (FedBN() | FedPer(), {*NORM, "head2.weight"}),
    ],
)
def test_which_tensors_stay_local(strategy, local):
    layout = run(strategy, [Bowl(0)], idle, model=network()).store.last(RunStarted).layout
    assert set(layout.having("local")) == local


def test_each_client_gets_its_own_values_back_unless_they_were_not_finite():
    found = {}

    def train(model, bowl, context):
        found[context.round, context.client] = model.w.item(), model.seen.item()
        shift(model, bowl, context)
        if (context.round, context.client) == (2, 1):
            model.seen.fill_(math.nan)

    result = run(KeepLocal("seen"), [Bowl(1), Bowl(5)], train, 3)
    assert [found[2, 0], found[2, 1], found[3, 0], found[3, 1]] == [(3, 1), (3, 5), (4, 2), (4, 5)]
    assert "'seen'" in result.store.last(UpdateRejected).reason
    assert result.model.seen.item() == 0


def test_local_heads_fit_clients_whose_labels_disagree():
    x = torch.linspace(-1, 1, 20)[:, None]
    sets = [TensorDataset(x, (sign * x[:, 0] > 0).long()) for sign in (1, -1)]

    def accuracy(strategy):
        torch.manual_seed(0)
        federation = Federation(
            task=LocalSGD(lr=0.5),
            model=nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 2)),
            clients={name: ClientData(train=rows, test=rows) for name, rows in enumerate(sets)},
            rounds=8,
            strategy=strategy,
            executor=InProcess(),
        )
        return federation.run().store.find_metric("accuracy", 8)

    assert accuracy(FedAvg()) == 0.5
    assert accuracy(FedPer()) > 0.9


def test_names_that_would_keep_nothing_local_are_refused():
    with pytest.raises(InvalidInput, match=r"'haed'.*head, head2"):
        run(KeepLocal(["head", "haed"]), [Bowl(0)], idle, model=network())
    with pytest.raises(InvalidInput, match="BatchNorm"):
        run(FedBN(), [Bowl(0)])
    tied = network()
    tied["head2"].weight = tied["head"].weight
    with pytest.raises(InvalidInput, match=r"tied to 'head\.weight'"):
        run(KeepLocal("head2"), [Bowl(0)], idle, model=tied)
