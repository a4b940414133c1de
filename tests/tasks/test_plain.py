"""Functions, clients and models as people have them, with no decorator and no wrapper."""

import copy
import dataclasses
import functools
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcore import ClientData, Federation, FLTask, LazyClients, TrainResult, errors, executors
from tests import small

SIZES = (10, 25, 7)


def net():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


with torch.random.fork_rng([]):
    torch.manual_seed(0)
    START = net()


def loaders():
    return [DataLoader(small.rows(size, size), batch_size=4) for size in SIZES]


def descend(model, data, optimizer):
    for x, y in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return loss


def train(model, data, lr=0.1):
    return descend(model, data, torch.optim.SGD(model.parameters(), lr=lr)).item()


def by_hand(trainer=train, rounds=2):
    model = copy.deepcopy(START)
    for _ in range(rounds):
        trained = [copy.deepcopy(model) for _ in SIZES]
        for each, loader in zip(trained, loaders(), strict=True):
            trainer(each, loader)
        states = [(each.state_dict(), n) for each, n in zip(trained, SIZES, strict=True)]
        mean = {key: sum(s[key] * n for s, n in states) / sum(SIZES) for key in states[0][0]}
        model.load_state_dict(mean)
    return model.state_dict()


def federation(task=train, **settings):
    usual = {"model": START, "clients": loaders(), "rounds": 2, "strict": True}
    return Federation(task=task, **usual | {"executor": executors.InProcess()} | settings)


def data_first(dataloader, model, loss_fn=None):
    train(model, dataloader)


def unusual_names(m, d):
    train(m, d)


def with_device(net, device, trainloader, valloader=None):
    assert (device, valloader) == (torch.device("cpu"), None)
    train(net, trainloader)


@torch.enable_grad()
def with_defaults(model, train_loader=("a global",), device="cuda"):
    assert device == "cpu"
    train(model, train_loader)


def settings_between(m, num_epochs, rows):
    train(m, rows)


def partly_annotated(criterion: nn.Module = None, *, rows: DataLoader, classifier: nn.Sequential):
    train(classifier, rows)


def returns_itself(model, data):
    return model, train(model, data)


def trains_a_copy(global_model, data):
    train(local := copy.deepcopy(global_model), data)
    return local


def returns_a_state(model, data):
    loss = train(local := copy.deepcopy(model), data)
    return local.state_dict(), loss


class Site:
    def fit(self, model, data, context):
        assert context.client in range(3)
        train(model, data)


@pytest.mark.parametrize(
    "trainer",
    [
        *(train, data_first, unusual_names, with_device, partly_annotated, Site().fit),
        *(returns_itself, trains_a_copy, returns_a_state, lambda model, data: train(model, data)),
        with_defaults,
        functools.partial(settings_between, num_epochs=1),
    ],
)
def test_a_plain_function_gives_fedavg_by_hand(trainer):
    torch.testing.assert_close(federation(FLTask(trainer)).run().weights, by_hand())


@pytest.mark.parametrize("bound", [False, True])
def test_an_optimizer_over_the_users_model_is_made_anew_for_each_turn(bound):
    def optimizer_of(model):
        groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].parameters()}]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)

    given, before = {"optimizer": optimizer_of(START)}, copy.deepcopy(START.state_dict())
    task = functools.partial(descend, **given) if bound else descend
    result = federation(task, config=None if bound else given).run()
    expected = by_hand(lambda model, data: descend(model, data, optimizer_of(model)))
    torch.testing.assert_close(result.weights, expected)
    assert small.same(START.state_dict(), before)


def test_an_optimizer_that_cannot_follow_the_model_is_refused():
    wider = torch.optim.SGD([*START.parameters(), nn.Parameter(torch.ones(1))])
    with pytest.raises(errors.InvalidTask, match="outside the model"):
        federation(descend, config={"optimizer": wider})
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(START.parameters()), 1)
    with pytest.raises(errors.InvalidTask, match="is a scheduler"):
        federation(descend, config={"optimizer": scheduler})


@dataclasses.dataclass
class Scores:
    loss: float
    f1: float


@pytest.mark.parametrize(
    ("returned", "metrics"),
    [
        (None, {}),
        (0.5, {"loss": 0.5}),
        (np.float32(0.5), {"loss": 0.5}),
        (torch.tensor(0.5, requires_grad=True), {"loss": 0.5}),
        ({"loss": torch.tensor(0.5), "top": {"five": 1}}, {"loss": 0.5, "top/five": 1}),
        ({"f1": 0.25, "num_examples": 3}, {"f1": 0.25}),
        ((0.5, 0.25), {"result/0": 0.5, "result/1": 0.25}),
        (namedtuple("Pair", "loss f1")(0.5, 0.25), {"loss": 0.5, "f1": 0.25}),
        (Scores(0.5, 0.25), {"loss": 0.5, "f1": 0.25}),
        (TrainResult(loss=0.5), {"loss": 0.5}),
    ],
)
def test_what_a_function_returns_becomes_its_metrics(returned, metrics):
    task = FLTask(lambda model, data: [train(model, data), returned][1], lambda m, d: returned)
    found = federation(task, rounds=1, test_data=small.rows(3)).run().metrics
    assert (found.get("train", {}), found.get("test", {})) == (metrics, metrics)


def test_a_result_that_is_lost_or_doubtful_is_reported():
    def history(model, data):
        return [train(model, data) for _ in range(2)]

    def test(model, data):
        x, y = data.tensors
        return (model(x).argmax(1) == y).float().mean()

    result = federation(FLTask(history, test), test_data=small.rows(9), strict=False).run()
    assert small.codes(result) == ["metric-dropped", "metric-unnamed"]


def weights_of(trainer, clients, **settings):
    def moving(model, data):
        model[0].bias.data += 1
        return {"seen": 1} | (trainer(data) or {})

    table = federation(moving, clients=clients, rounds=1, **settings).run().store.table()
    return [
        w for client, w in zip(table["client"], table["weight"], strict=True) if client is not None
    ]


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: DataLoader(rows, 4),
        lambda rows: list(DataLoader(rows, 4)),
        lambda rows: list(rows),
        lambda rows: rows.tensors,
        lambda rows: list(rows.tensors),
        lambda rows: rows.tensors[0].numpy(),
        lambda rows: {"x": rows.tensors[0], "y": rows.tensors[1]},
    ],
)
def test_data_arrives_as_it_was_given_and_weighs_its_rows(form):
    clients, seen = [form(small.rows(size)) for size in SIZES], []
    assert weights_of(seen.append, clients) == list(SIZES)
    assert all(a is b for a, b in zip(seen, clients, strict=True))


class OnDevice:
    """A wrapper of a loader, whose length is that of its batches."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("form", [lambda rows: DataLoader(rows, 4), list])
def test_any_iterable_is_counted_in_rows_as_it_is_read(form):
    clients = [OnDevice(form(small.rows(size))) for size in SIZES]
    assert weights_of(lambda data: {"items": len(list(data))}, clients)[::2] == list(SIZES)


def test_data_without_rows_needs_a_count():
    assert weights_of(lambda path: {"examples": 9}, {"a": "a.csv"}) == [9]
    with pytest.raises(errors.FedcoreError, match=r'return \{"examples"'):
        weights_of(lambda path: None, {"a": "a.csv"})


def test_a_parameters_name_asks_for_batches_or_columns():
    def batched(model, loader):
        return {"batches": len(loader), "loss": train(model, loader)}

    def columns(model, x_train, y_train):
        return {"rows": len(y_train), "loss": train(model, [(x_train, y_train)])}

    for rows in (small.rows(70), small.rows(70).tensors):
        assert federation(batched, clients=[rows]).run().metrics["train"]["batches"] == 3
        assert federation(columns, clients=[rows]).run().metrics["train"]["rows"] == 70


def test_a_tuple_of_ready_batches_is_no_pair_of_columns():
    def autoencoder(model, loader):
        assert loader is batches
        model[0].bias.data += 1

    batches = small.rows(8).tensors[0].split(4)
    federation(autoencoder, clients=[batches]).run()


def test_a_failure_on_a_data_set_says_how_to_get_batches():
    with pytest.raises(errors.AllClientsFailed, match="name the parameter 'loader'"):
        federation(
            model=nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), clients=[small.rows(3)]
        ).run()


@pytest.mark.parametrize(
    "form",
    [
        iter,
        lambda given: zip("abc", given, strict=True),
        lambda given: dict(zip("abc", given, strict=True)),
        lambda given: [ClientData(each) for each in given],
        lambda given: [{"train": each, "validation": each} for each in given],
        lambda given: LazyClients(3, given.__getitem__),
    ],
)
def test_clients_in_every_form(form):
    result = federation(clients=form(loaders())).run()
    torch.testing.assert_close(result.weights, by_hand())


def test_lazy_clients_load_only_on_access_and_check_their_arguments():
    loaded = []
    clients = LazyClients(3, loaded.append)
    assert [name in clients for name in (2, np.int64(2), 3, "2")] == [True, True, False, False]
    assert loaded == []
    clients[np.int64(1)]
    assert loaded == [1]
    with pytest.raises(errors.InvalidInput, match="whole number"):
        LazyClients(1e3, loaded.append)
    with pytest.raises(errors.InvalidInput, match="takes a function"):
        LazyClients(3, loaders())


def test_a_built_model_follows_the_seed_and_leaves_the_hosts_generators_alone(tmp_path):
    def build():
        random.random(), np.random.rand()
        return net()

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before = generators()
    federation(model=build, rounds=1, run_dir=tmp_path).run()
    result = federation(model=build, run_dir=tmp_path).run()
    assert generators() == before
    torch.testing.assert_close(result.weights, by_hand())
    assert federation(model=build, seed=1).run().weights_sha256 != result.weights_sha256


def generator(model, data):
    yield


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": lambda model, lr=1: None}, "no parameter for the data.*model, lr"),
        ({"task": lambda loader, optimizer: None}, "no parameter for the model"),
        ({"task": descend}, "Nothing supplies the parameter 'optimizer'"),
        ({"task": generator}, "yields"),
        ({"config": {"rate": 1}}, "no such parameter"),
        ({"model": nn.Linear}, "cannot call Linear.*in_features"),
        ({"model": lambda: None}, "returned None"),
        ({"model": "resnet"}, "cannot be a str"),
        ({"clients": loaders()[0]}, "cannot be one DataLoader"),
        ({"clients": small.rows(5).tensors}, "cannot be one tuple"),
        ({"clients": [tuple(loaders())]}, "Say what each is for"),
        ({"clients": [(small.rows(5), small.rows(2))]}, "Say what each is for"),
        ({"clients": [{"train": small.rows(2), "holdout": small.rows(2)}]}, "split 'holdout'"),
    ],
)
def test_a_mistake_is_named_before_the_run(settings, words):
    with pytest.raises(errors.InvalidInput, match=words):
        federation(**settings)
