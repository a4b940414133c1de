import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import ClientData, Context, TestResult, TrainResult, events, federate
from tests import small


@pytest.mark.parametrize("count", [3, 40])
def test_fedavg_equals_a_plain_loop_on_unequal_clients(count):
    loaders = [DataLoader(small.rows(5 + 3 * i, i), batch_size=4) for i in range(count)]
    start = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    expected = copy.deepcopy(start)
    total = sum(len(loader.dataset) for loader in loaders)
    for _ in range(3):
        mean = dict.fromkeys(expected.state_dict(), 0)
        for loader in loaders:
            local = copy.deepcopy(expected)
            small.sgd(local, loader, 0.2)
            for name, tensor in local.state_dict().items():
                mean[name] += tensor.double() * len(loader.dataset) / total
        expected.load_state_dict(mean)

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader) -> TrainResult:
        return TrainResult(loss=small.sgd(model, data, 0.2))

    before = copy.deepcopy(start.state_dict())
    clients = {i: ClientData(train=loader) for i, loader in enumerate(loaders)}
    result = small.federation(train, model=start, clients=clients).run()
    torch.testing.assert_close(result.weights, dict(expected.state_dict()), atol=1e-6, rtol=1e-5)
    assert small.same(result.model.state_dict(), result.weights)
    assert small.same(start.state_dict(), before)
    assert (result.rounds, result.reason) == (3, "completed")


def test_the_seed_decides_the_bytes_and_the_order_of_clients_does_not():
    clients = small.clients(6)
    backwards = dict(reversed(clients.items()))
    digests = [
        small.federation(clients=listed, cohort=3, seed=seed).run().weights_sha256
        for listed, seed in ((clients, 0), (backwards, 0), (clients, 1))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_metrics_merge_by_weight_and_stay_available_by_client():
    @federate.trainer.pytorch
    def train(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
        context.log("loss", 100)
        loss, examples = {"c0": (0.5, 1), "c1": (1.25, 2)}[context.client]
        return TrainResult(loss=loss, metrics={"steps": 2 * examples}, examples=examples)

    store = small.federation(train, clients=small.clients(2), merge={"steps": "sum"}).run().store
    assert store.series("loss", "train") == {1: 1.0, 2: 1.0, 3: 1.0}
    assert store.find_metric("steps", 1, "train") == 6
    own = [e for e in store.events(events.MetricRecorded, round=1) if e.split == "train"]
    losses = [(e.client, e.value, e.weight) for e in own if e.name == "loss" and not e.progress]
    assert losses == [("c0", 0.5, 1), ("c1", 1.25, 2)]
    assert [e.value for e in own if e.progress] == [100, 100]


def test_clients_are_tested_on_their_own_splits_beside_the_central_test():
    @federate.tester.pytorch
    def size(model: nn.Module, data: Dataset) -> TestResult:
        return TestResult(loss=len(data))

    rows = small.rows
    clients = {
        "a": ClientData(rows(4), val=rows(2), test=rows(1)),
        "b": ClientData(rows(4), test=rows(3)),
        "c": ClientData(rows(4)),
    }
    metrics = small.federation(tester=size, clients=clients, cohort=1).run().metrics
    assert metrics["val"] == {"loss": 2}
    assert metrics["test"] == {"loss": 40, "clients/loss": (1 * 1 + 3 * 3) / 4}


def test_a_round_logs_its_facts_in_order():
    log = small.federation(clients=small.clients(2), rounds=1).run().store.events()
    assert [event.seq for event in log] == list(range(1, len(log) + 1))
    assert [type(e).__name__ for e in log if not isinstance(e, events.MetricRecorded)] == [
        "RunStarted",
        "RoundStarted",
        "UpdateAccepted",
        "UpdateAccepted",
        "RoundCompleted",
        "CheckpointSaved",
        "RoundTimed",
        "RunFinished",
    ]
    size = sum(tensor.nbytes for tensor in small.net().state_dict().values())
    assert {e.bytes for e in log if isinstance(e, events.UpdateAccepted)} == {size}
