import inspect
import math
import re
from pathlib import Path

import msgspec
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, Federation, strategies
from fedcore.errors import FedcoreWarning, InvalidInput, RunMismatch, UnsoundMix
from fedcore.executors import InProcess, Processes
from fedcore.ports.stage import Capability, Stage
from fedcore.strategies import (
    EMA,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedBN,
    FedBuff,
    FedNova,
    FedProx,
    KeepLocal,
    Krum,
    Median,
    Scaffold,
    Strategy,
    Synchronous,
    TrimmedMean,
)
from fedcore.training import LocalSGD
from fedcore.weights import weights_sha256
from tests import small
from tests.strategies.toys import Bowl, final, path, run, sgd

ARGUMENTS = {"FedProx": [0.1], "KeepLocal": ["3.bias"], "QFedAvg": [0.1, 0.1]}
EVERY = {name: getattr(strategies, name)(*ARGUMENTS.get(name, [])) for name in strategies.__all__}
LIKE_FEDAVG = {"Ditto", "FedAvg", "Strategy", "Synchronous"}


def blobs(strategy, rounds, **settings):
    """Four clients of unequal sizes, and three classes in eight dimensions."""
    torch.manual_seed(0)
    centres, clients = torch.randn(3, 8), {}
    for name, size in enumerate((20, 30, 40, 60)):
        y = torch.randint(3, (size,))
        rows = TensorDataset(centres[y] + 0.6 * torch.randn(size, 8), y)
        clients[name] = ClientData(train=rows, test=rows)
    return Federation(
        task=LocalSGD(lr=0.1),
        model=nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)),
        clients=clients,
        rounds=rounds,
        strategy=strategy,
        test_every=rounds,
        **{"executor": InProcess(), **settings},
    ).run()


@pytest.fixture(scope="module")
def fedavg():
    return blobs(FedAvg(), 6).weights


@pytest.mark.parametrize("name", sorted(EVERY.keys() - LIKE_FEDAVG))
def test_defaults_train_well_and_differ_from_fedavg(name, fedavg):
    result = blobs(EVERY[name], 6)
    assert result.store.find_metric("accuracy", 6) > 0.9
    assert (result.weights["0.weight"] - fedavg["0.weight"]).abs().max() > 1e-4


@pytest.mark.parametrize(
    "strategy",
    [
        Scaffold() | FedAvgM(),
        FedProx(0.1) | FedAdam() | EMA(),
        FedBuff(buffer=2) | FedNova(),
        Synchronous() | Krum(),
    ],
)
def test_a_resumed_run_is_the_same_run(strategy, tmp_path):
    bowls = [Bowl(centre, 1 + centre % 2, steps=1 + centre % 3) for centre in range(6)]
    whole = run(strategy, bowls, sgd(0.1), 9, cohort=4)
    for rounds in (2, 5, 9):
        pieces = run(strategy, bowls, sgd(0.1), rounds, cohort=4, run_dir=tmp_path)
    assert weights_sha256(pieces.weights) == weights_sha256(whole.weights)
    for name, split in (("w", "test"), ("simulated_time", "train")):
        assert pieces.store.series(name, split) == whole.store.series(name, split)


@pytest.mark.parametrize(
    ("first", "second"),
    [(FedProx(0.1), FedProx(0.2)), (Median(), TrimmedMean()), (FedBuff(), FedBuff(spread=2))],
)
def test_a_run_does_not_resume_with_other_settings(first, second, tmp_path):
    run(first, [Bowl(1)] * 3, sgd(), run_dir=tmp_path)
    with pytest.raises(RunMismatch):
        run(second, [Bowl(1)] * 3, sgd(), 2, run_dir=tmp_path)


def test_a_worker_process_gives_the_same_bytes():
    strategy = FedBuff() | FedProx(0.1) | Scaffold() | FedNova() | FedAdam() | FedBN() | EMA()
    here, there = blobs(strategy, 4), blobs(strategy, 4, executor=Processes(workers=1))
    assert weights_sha256(here.weights) == weights_sha256(there.weights)
    assert here.store.series("loss") == there.store.series("loss") != {}


def test_combined_strategies_each_do_their_part():
    # FedProx's deltas are 5/8 of the way to 8; the velocities are 5 and 2.5 + 3.4375.
    strategy = FedProx(0.5, server_lr=0.25) | FedAvgM(momentum=0.5, server_lr=2)
    assert path(strategy, [Bowl(8)], sgd(), 2) == approx([2.5, 2.5 + 5.9375 / 2])


def test_a_users_stage_joins_in():
    class Signs(Stage, frozen=True):
        def step(self, delta, total, server):
            return {name: change.sign() for name, change in delta.items()}

    assert final(Median() | Signs(), [Bowl(-3), Bowl(-2), Bowl(90)]) == [-1]
    assert final(Signs() | FedAvgM(momentum=0.5), [Bowl(90)], rounds=2) == [1 + 1.5]


def test_the_guide_lists_every_hook_in_the_order_in_which_it_runs():
    guide = (Path(__file__).parents[2] / "docs/guides/extending.md").read_text()
    listed, calls = re.findall(r"stage\.Stage\.(\w+)\]", guide), []

    def recording(hook):
        def record(self, *arguments):
            calls.append((hook, type(self).__name__))
            return getattr(Stage, hook)(self, *arguments)

        return record

    own = [f for f in vars(Stage).values() if inspect.isfunction(f)]
    assert sorted(f.__name__ for f in own if f.__qualname__.startswith("Stage.")) == sorted(listed)
    hooks = {hook: recording(hook) for hook in listed[listed.index("announce") :]}
    run(Strategy(*(type(Stage)(name, (Stage,), dict(hooks))() for name in "AB")), [Bowl(1)])
    backwards = ("receive", "combine")
    assert calls == [(hook, name) for hook in hooks for name in ("AB", "BA")[hook in backwards]]


def test_every_stage_can_be_rebuilt_from_its_fields():
    stages = [stage for strategy in EVERY.values() for stage in strategy.stages]
    assert [msgspec.json.decode(msgspec.json.encode(s), type=type(s)) for s in stages] == stages


@pytest.mark.parametrize(
    ("first", "second"), [(Median(), Krum()), (FedBuff(), Synchronous()), (Scaffold(), Median())]
)
def test_unsound_combinations_are_refused(first, second):
    with pytest.raises(UnsoundMix):
        first | second


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: FedProx(-1), "mu"),
        (lambda: FedAvg(server_lr=math.nan), "server_lr"),
        (lambda: FedAvgM(momentum=1), "momentum"),
        (lambda: FedAdam(tau=0), "tau"),
        (lambda: TrimmedMean(0.5), "fraction"),
        (lambda: Krum(1.5), "faulty"),
        (lambda: FedBuff(buffer=0), "buffer"),
        (lambda: FedBuff(speeds={"a": 0}), "speed of 'a'"),
        (lambda: FedBuff(speeds=[1, 2]), "speeds"),
        (lambda: EMA(1), "decay"),
        (lambda: KeepLocal([]), "layers"),
        (lambda: Strategy(FedAvg()), "not a stage"),
    ],
)
def test_a_bad_setting_is_named(make, named):
    with pytest.raises(InvalidInput, match=named):
        make()


def test_a_misspelt_hook_is_reported_and_a_helper_is_not():
    class Careless(Stage, frozen=True):
        def recieve(self, update, receipt):
            return update

        def steps(self):
            return 3

    with pytest.warns(FedcoreWarning, match=r"Careless.recieve\(\).*Rename it to receive") as told:
        small.federation(strategy=Strategy(Careless())).run()
    assert len(told) == 1


def test_a_hook_that_a_declaration_leaves_out_is_refused():
    class Modest(Stage, frozen=True):
        capabilities = Capability.SENDS

        def receive(self, update, receipt):
            return update

    with pytest.raises(InvalidInput, match=r"receive\(\).*Capability.RECEIVES"):
        small.federation(strategy=Strategy(Modest()))
