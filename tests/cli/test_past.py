"""`fedcore evaluate`, `fork` and `replay`."""

import operator
from pathlib import Path

import pytest

from fedcore import harness, open_run
from tests import small
from tests.engine.test_steering import steered


def test_a_run_is_replayed_forked_and_its_fork_resumed(fedcore, run):
    keeping = ("--set", "snapshots={name='KeepEvery', n=2}")
    parent = run("--rounds", 4, "--run-dir", "a", *keeping, "--json").json
    assert open_run("a").snapshots() == [0, 2, 4]
    assert fedcore("replay", "a", "--json").json["first_difference"] is None
    assert "in 4 rounds" in fedcore("replay", "a").out
    same = fedcore("fork", "a", "--at", 2, "--json").json
    assert (same["weights_sha256"], same["warnings"]) == (parent["weights_sha256"], [])

    flags = ("--at", 1, "--lr", 0.5, "--without", "client-0")
    whole = fedcore("fork", "a", *flags, "--json").json
    assert fedcore("fork", "a", *flags, "--run-dir", "b", "--rounds", 2).status == 0
    resumed = fedcore("run", "--run-dir", "b", "--rounds", 4, "--json").json
    assert resumed["weights_sha256"] == whole["weights_sha256"] != parent["weights_sha256"]
    assert f"after round 1 of {Path('a').resolve()}, without client-0" in fedcore("show", "b").out
    assert fedcore("replay", "b").status == 0


def test_a_fork_follows_what_a_host_did_to_its_parent_but_for_its_flags(fedcore):
    def federation(**changes):
        table = {"rounds": 2, "workers": 0, "model": "linear", "task.batch_size": 200}
        experiment = harness.Experiment().changed(table | {"data.clients": 4} | changes)
        return harness.federation(experiment, run_dir=f"run of {changes}")

    def commanded(federation, **settings):
        remove = operator.methodcaller("remove_clients", ["client-0"])
        configure = operator.methodcaller("configure", **settings)
        return steered(federation, remove, configure).weights_sha256

    def forked(*flags):
        ended = fedcore("fork", "run of {}", "--at", 0, *flags, "--json").json
        assert ended["warnings"] == []
        return ended["weights_sha256"]

    assert commanded(federation(), config={"lr": 0.5}, cohort=2) == forked()
    assert commanded(federation(name="usual rate"), cohort=2) == forked("--lr", 0.1)
    assert commanded(federation(cohort=3), config={"lr": 0.5}) == forked("--cohort", 3)
    twice = commanded(federation(name="twice"), config={"lr": 0.5, "epochs": 2}, cohort=2)
    assert twice == forked("--epochs", 2)
    idle = fedcore("fork", "run of {}", "--at", 2, "--lr", 0.3, "--json").json["warnings"]
    assert "fork-setting-unused" in str(idle)


def test_a_trainer_that_is_not_deterministic_exits_1(fedcore):
    Path("shaky.py").write_text(
        "import random, torch\n"
        "def loss(outputs, targets):\n"
        "    chance = random.SystemRandom().uniform(1, 2)\n"
        "    return chance * torch.nn.functional.cross_entropy(outputs, targets)\n"
    )
    Path("e.toml").write_text('rounds = 2\nworkers = 0\nmodel = "linear"\ntask.loss = "shaky:loss"')
    assert fedcore("run", "e.toml", "--run-dir", "a").status == 0
    assert "Name its experiment file" in fedcore("replay", "a").err
    found = fedcore("replay", "a", "e.toml")
    assert (found.status, found.out.startswith("Round 1 is the first to differ")) == (1, True)


def test_a_model_is_evaluated_on_new_rows_as_it_learnt_to_read_them(fedcore):
    def write(name, ages):
        rows = (f"{age},{'yes' if age > 50 else 'no'}" for age in ages)
        Path(name).write_text("\n".join(["age,ill", *rows]))

    write("all.csv", [*range(10, 40), *range(60, 90)])
    write("old.csv", range(70, 99))
    flags = ("--data", "all.csv", "--label", "ill", "--clients", 2, "--workers", 0, "--rounds", 5)
    trained = fedcore("run", *flags, "--run-dir", "a", "--json").json
    same = fedcore("evaluate", "a", "--json")
    assert same.json["metrics"]["test"] == trained["splits"]["test"]
    best = fedcore("evaluate", "a", "--round", "best", "--json").json
    assert best["round"] == trained["best"]["round"]
    new = fedcore("evaluate", "a", "--test", "old.csv")
    assert "accuracy 1" in new.out
    assert "not the run's own" not in same.out + new.out
    assert "not the run's own" in fedcore("evaluate", "a", "--data", "old.csv").out
    assert (
        "encoded otherwise" in fedcore("fork", "a", "--at", 1, "--data", "all.csv", "old.csv").err
    )


def test_a_central_test_of_local_layers_is_pointed_out(fedcore):
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("x,y\n" + "".join(f"{n % 7},{n % 2}\n" for n in range(20)))
    flags = ("--data", "a.csv", "b.csv", "--label", "y", "--workers", 0, "--rounds", 1)
    flags += ("--strategy", "FedPer")
    assert "untrained" in fedcore("run", *flags).out
    own = fedcore("run", *flags, "--set", "data.test_on_clients=true").out
    assert "test accuracy" in own and "untrained" not in own


@pytest.mark.parametrize("command", [["evaluate"], ["replay"], ["fork", "--at", 1]])
def test_a_folder_that_no_experiment_made_exits_2(fedcore, command):
    assert "not a run folder" in fedcore(*command, "nowhere").err
    small.federation(run_dir="own").run()
    ended = fedcore(*command, "own")
    assert (ended.status, "Python program" in ended.err) == (2, True)


def test_evaluate_refuses_a_flag_that_would_have_no_effect(fedcore):
    ended = fedcore("evaluate", "a", "--lr", 1)
    assert (ended.status, "There is no option --lr" in ended.err) == (2, True)
