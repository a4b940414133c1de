"""A model that is only arrays, with the user's own function."""

import copy
from collections import namedtuple

import anyio
import numpy as np
import pandas
import pytest
import scipy.sparse

from fedcore import Federation, FLTask, errors, executors, strategies
from fedcore.checkpointing import KeepLastN
from fedcore.training import LocalSGD
from fedcore.weights import torch_private
from tests import small

SIZES = (12, 30, 5)
START = {"w": np.zeros(3, np.float32), "b": 0.0}


def pair(size):
    x = np.random.default_rng(size).normal(size=(size, 3))
    return x, x @ [1.0, -2.0, 0.5] + 3


def stepped(params, data, lr=0.1):
    x, y = data
    error = x @ params["w"] + params["b"] - y
    return {"w": params["w"] - lr * x.T @ error / len(y), "b": params["b"] - lr * error.mean()}


def mse(params, x, y):
    return np.mean((x @ params["w"] + params["b"] - y) ** 2)


def by_hand(rounds=3):
    params = START
    for _ in range(rounds):
        trained = [stepped(params, pair(size)) for size in SIZES]
        params = {k: np.average([t[k] for t in trained], 0, SIZES) for k in params}
    return params


def federation(task=stepped, **settings):
    usual = {"model": START, "clients": [pair(size) for size in SIZES], "rounds": 3, "strict": True}
    return Federation(task=task, **usual | {"executor": executors.InProcess()} | settings)


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-5)


def in_place(params, data):
    new = stepped(params, data)
    params["w"][:] = new["w"]
    params["b"] = new["b"]
    return 0.5


@pytest.mark.parametrize(
    ("trainer", "metrics"),
    [
        (stepped, {}),
        (in_place, {"loss": 0.5}),
        (lambda params, data: {"b": in_place(params, data)}, {"b": 0.5}),
        (lambda params, data: (stepped(params, data), 0.5), {"loss": 0.5}),
        (lambda params, data: ({"f1": 0.5}, stepped(params, data)), {"f1": 0.5}),
        (lambda params, X, y: stepped(params, (X, y)) | {"loss": 0.5}, {"loss": 0.5}),
    ],
)
def test_changed_or_returned_arrays_give_fedavg_by_hand(trainer, metrics):
    result = federation(trainer).run()
    assert_close(result.model, by_hand())
    assert (result.model["w"].dtype, type(result.model["b"])) == (np.float32, float)
    assert result.metrics.get("train", {}) == metrics
    assert not START["w"].any()


@pytest.mark.parametrize("form", [pandas.DataFrame, scipy.sparse.csr_matrix])
def test_tables_and_sparse_matrices_weigh_their_rows(form):
    clients = [(form(x), y) for x, y in map(pair, SIZES)]
    assert_close(federation(clients=clients).run().model, by_hand())


Layer = namedtuple("Layer", "kernel bias")


def plus_one(tree):
    if isinstance(tree, dict):
        return {key: plus_one(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(map(plus_one, tree))
    return None if tree is None else tree + 1


@pytest.mark.parametrize(
    "tree",
    [
        np.ones((2, 3)).T,
        [np.ones((2, 2), np.float16), np.ones(2)],
        (np.ones(2), 1.0),
        [Layer(np.ones(2), None), (), Layer(np.ones(1), np.ones(1))],
        {"dense": {"type": np.ones(2), 3: np.ones(1)}, "dense.3": np.zeros(1), "steps": 7},
    ],
)
@pytest.mark.parametrize("with_loss", [False, True])
def test_any_nesting_comes_back_as_it_went_in(tree, with_loss):
    def train(params, data):
        return (plus_one(params), 0.5) if with_loss else plus_one(params)

    result = federation(train, model=copy.deepcopy(tree), rounds=2).run()
    assert repr(result.model) == repr(plus_one(plus_one(tree)))


def test_half_precision_arrays_are_not_warned_of_torchs_slow_products(monkeypatch):
    monkeypatch.setattr(torch_private, "is_slow_on_this_cpu", lambda dtype: True)
    half = [np.ones((2, 2), np.float16)]
    assert not federation(lambda params, data: plus_one(params), model=half).run().warnings


def test_results_forks_and_a_live_run_give_arrays(tmp_path):
    settings = {"task": FLTask(stepped, mse), "test_data": pair(20), "checkpointing": KeepLastN(3)}

    async def first_round():
        async with federation(rounds=1, run_dir=tmp_path, **settings).start() as run:
            await run.result()
            return run.model()

    assert_close(anyio.run(first_round), by_hand(1))
    resumed = federation(run_dir=tmp_path, **settings)
    result = resumed.run()
    assert result.weights_sha256 == federation(**settings).run().weights_sha256
    assert_close(result.model_at(2), by_hand(2))
    assert_close(resumed.fork(at=1, rounds=4).run().model, by_hand(4))
    assert resumed.evaluate(START)["test"]["loss"] == pytest.approx(mse(START, *pair(20)))
    assert result.metrics["test"]["loss"] == pytest.approx(mse(result.model, *pair(20)))


def test_an_array_can_stay_with_its_client():
    result = federation(strategy=strategies.KeepLocal("b"), rounds=1).run()
    assert result.client_model(1)["b"] == pytest.approx(stepped(START, pair(30))["b"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": {"w": np.zeros(3), "b": 0}}, r"\['b'\] is float64.*0\.0, say"),
        ({"task": lambda p, data: {"w": np.ones(4), "b": 1.0}}, r"shape \(4,\)"),
        ({"task": lambda p, data: {"w": np.ones(3)}}, r"\['b'\] is missing"),
        ({"model": START | {"name": "linear"}}, r"\['name'\] is a str"),
        ({"model": {}}, "holds no array"),
        ({"task": small.train}, "Remove its decorator"),
        ({"task": LocalSGD()}, "LocalSGD trains a torch.nn.Module"),
        ({"strategy": strategies.FedProx(0.1)}, "works through the trainer's optimizer"),
        ({"task": lambda p, data: [stepped(p, data), None][1]}, "exactly zero"),
    ],
)
def test_a_mistake_is_named(settings, words):
    with pytest.raises(errors.FedcoreError, match=words):
        federation(**settings).run()
