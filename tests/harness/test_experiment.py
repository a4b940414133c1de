import dataclasses
import re
import sys
from pathlib import Path

import pytest
import torch

from fedcore import events, strategies
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, federation
from fedcore.harness.dataset import load_data
from fedcore.harness.registry import build, catalog
from fedcore.harness.sweep import cells
from fedcore.settings.run import RunSettings

CLEAN = """\
# Café
rounds = 2
workers = 0
strategy = { name = "FedProx", mu = 0.01 }

[task]
lr = 0.05
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def read(text, encoding="utf-8"):
        (tmp_path / "trial.toml").write_bytes(text.encode(encoding))
        return Experiment.read(tmp_path / "trial.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(read, encoding, newline):
    assert read(CLEAN.replace("\n", newline), encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "trial.toml: There is no key 'round'. Did you mean 'rounds'?"),
        ("# rounds = 3", "sets nothing"),
        ("Rounds = 3", "Did you mean 'rounds'?"),
        ("lr = 0.1", "belongs under [task]"),
        ("rounds = 0", "rounds must be a whole number of at least 1, not 0"),
        ("rounds = 2.5", "rounds must be a whole number, not 2.5"),
        ("rounds = true", "rounds must be a whole number, not True"),
        ("[task]\nlr = 0,1", "line 2"),
        ("model = mlp", "Put text in quotes"),
        ("model = \u201cmlp\u201d", "straight quotes"),
        ('[data]\nsource = "C:\\data"', "single quotes"),
        ("[task]\nepoch = 2", "task LocalSGD: There is no key 'epoch'. Did you mean 'epochs'?"),
        ("[task]\nrounds = 2", "'rounds' belongs at the top"),
        ("[task]\nmomentum = 1", "momentum must be a finite number at least 0 and below 1"),
        ("task.lr = 1\nconfig.lr = 2", "both [task] and [config]"),
        ('checkpointing = "KeepBest"', "The key 'metric' is missing"),
        ("[config]\nlrr = 1", "Did you mean 'lr'?"),
        ('strategy = "FedAverage"', "Did you mean 'FedAvg'?"),
        ('strategy = "FedProx"', "strategy FedProx: The key 'mu' is missing"),
        ("[strategy]\nmu = 1", "Say which one with name"),
        ('strategy = "no_such_module:make"', "cannot be imported"),
        ('strategy = "fedcore.strategies:FedAdan"', "Did you mean 'FedAdam'?"),
        ('sampler = "fractions:Fraction"', "has no sample"),
        ("[data]\nclient = 3", "data: There is no key 'client'. Did you mean 'clients'?"),
        ('[data]\npartition = {name = "dirichlet", alpha = 0}', "partition dirichlet: alpha"),
        ('[data]\nsource = "$NO_SUCH_VARIABLE/x"', "NO_SUCH_VARIABLE. Set it"),
        ('[data]\nonly = ["client-77"]', "Did you mean 'client-7'?"),
        ("[data.table]\nseperator = ';'", "Did you mean 'separator'?"),
        ('[sweep]\ndirection = "higher"', "Did you mean 'highest'?"),
        ("[sweep]\nseed = 3", "sweep: There is no key 'seed'. Did you mean 'seeds'?"),
    ],
)
def test_a_mistake_is_told_with_its_place_and_fix(read, text, message):
    with pytest.raises(InvalidInput) as caught:
        federation(read(text))
    assert message in str(caught.value)


def test_loose_spellings_mean_the_same(read):
    loose = read('rounds = 1e2\ncohort = "3"\n[sweep]\nseeds = 4')
    assert (loose.rounds, loose.cohort, loose.sweep.seeds) == (100, 3, [4])
    assert type(build("strategy", "fed_adam", None)) is strategies.FedAdam


def test_changing_a_key_keeps_its_neighbours_and_the_original(read):
    original = read(CLEAN)
    changed = original.changed({"strategy.mu": 1.0, "task": {"epochs": 2}, "model.hidden": [5]})
    assert changed.strategy == {"name": "FedProx", "mu": 1.0}
    assert changed.task == {"lr": 0.05, "epochs": 2}
    assert changed.model == {"name": "mlp", "hidden": [5]}
    assert original == read(CLEAN)


def test_every_strategy_has_a_name():
    assert catalog("strategy").keys() >= set(strategies.__all__) - {"Strategy"}


def test_users_pieces_lie_beside_the_file(read, tmp_path):
    (tmp_path / "own_pieces.py").write_text(
        """
from torch import nn
from torch.utils.data import DataLoader
from fedcore import TestResult, TrainResult, federate
from fedcore.ports.stage import Stage

heard = []
hear = heard.append

def model(outputs, start):
    model = nn.Linear(1, outputs)
    nn.init.constant_(model.bias, start)
    return model

@federate.trainer.pytorch
def train(model: nn.Module, data: DataLoader, step: float) -> TrainResult:
    model.bias.data += step
    return TrainResult(loss=0)

@federate.tester.pytorch
def test(model: nn.Module, data: DataLoader) -> TestResult:
    return TestResult(loss=model.bias[0])

class Scale(Stage):
    by: float

    def step(self, delta, total, server):
        return {name: tensor * self.by for name, tensor in delta.items()}
"""
    )
    experiment = read(
        """
rounds = 2
workers = 0
model = { name = "own_pieces:model", start = 1 }
strategy = ["FedAvg", { name = "own_pieces:Scale", by = 3 }]
task = { trainer = "own_pieces:train", tester = "own_pieces:test" }
config = { step = 0.5 }
subscribers = "own_pieces:hear"
"""
    )
    before = torch.get_rng_state()
    assert federation(experiment).run().store.series("loss") == pytest.approx({1: 2.5, 2: 4.0})
    assert isinstance(sys.modules["own_pieces"].heard[-1], events.RunFinished)
    assert torch.equal(torch.get_rng_state(), before)


def test_baselines_share_the_federations_test_set():
    whole, alone, pooled = (
        load_data(Experiment(data=data)) for data in ({}, {"only": "client-3"}, {"pooled": True})
    )
    assert list(alone.clients) == ["client-3"]
    assert len(pooled.clients["pooled"].train) == whole.examples - len(whole.test)
    for data in (alone, pooled):
        assert torch.equal(data.test.tensors[0], whole.test.tensors[0])


def test_paths_start_at_the_file_and_may_be_patterns(read, tmp_path):
    for site in ("north", "south"):
        rows = "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in range(20))
        (tmp_path / f"{site}.csv").write_text(f"x,y\n{rows}")
    data = load_data(read('[data]\nsource = "*.csv"\nlabel = "y"\ntest_on_clients = true'))
    assert (len(data.clients), data.examples, data.test) == (2, 40, None)
    assert all(len(client.test) for client in data.clients.values())


def test_policies_samplers_and_compression_act_as_their_python_twins(read):
    experiment = read(
        """
rounds = 9
cohort = 3
workers = 0
model = "linear"
sampler = "by-loss"
compression = { name = "TopK", fraction = 0.1 }
stopping = { name = "TargetMetric", metric = "loss", target = 100 }
checkpointing = [{ name = "KeepLastN", n = 2 }, { name = "KeepBest", metric = "loss" }]
"""
    )
    result = federation(experiment).run()
    assert (result.rounds, result.store.checkpoints()) == (1, [1])
    sizes = [update.bytes for update in result.store.events(events.UpdateAccepted)]
    assert len(sizes) == 3
    assert max(sizes) < 650 * 4 / 2


def test_a_schedule_starts_from_the_tasks_own_rate(read):
    experiment = read(
        """
rounds = 3
cohort = 1
workers = 0
task.lr = 0.4
schedules = { name = "Plateau", setting = "lr", patience = 0, threshold = 100 }
"""
    )
    changes = federation(experiment).run().store.events(events.SettingChanged)
    assert (changes[-1].name, changes[-1].value) == ("lr", 0.2)


def test_the_manuals_files_are_valid(read):
    page = (Path(__file__).parents[2] / "docs/guides/experiments.md").read_text()
    blocks = re.findall(r"```toml.*?\n(.*?)```", page, re.DOTALL)
    usable = [block for block in blocks if "mine:" not in block]
    assert len(usable) == 4
    for text in usable:
        for cell in cells(read(text))[:3]:
            federation(cell.experiment)


def test_the_docstring_names_the_keys_that_are_taken_from_federation():
    shared = {each.name for each in dataclasses.fields(RunSettings)}
    assert shared <= set(re.findall(r"`(\w+)`", Experiment.__doc__))
