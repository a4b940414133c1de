"""The commands that read a run: events, show, export, predict and verify."""

import json
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

from fedcore import ClientData, Federation, executors, open_run, results
from fedcore.harness import Predictor
from fedcore.training import LocalSGD, cnn
from fedcore.weights import weights_sha256
from tests.cli.conftest import QUICK


def federation(model=None, loss=cross_entropy, rows=(4, 4, 4), **settings):
    return Federation(
        model=nn.Linear(3, 3) if model is None else model,
        clients={
            f"site {i}": ClientData(train=(torch.ones(count, 3), torch.arange(count) % 3))
            for i, count in enumerate(rows)
        },
        executor=executors.InProcess(),
        **{"task": LocalSGD(loss, batch_size=100), "rounds": 3, "run_dir": "kept", **settings},
    )


def test_events_are_the_log_as_json_lines(fedcore):
    federation().run()
    lines = [json.loads(line) for line in fedcore("events", "kept").out.splitlines()]
    with open_run("kept") as store:
        assert [line["seq"] for line in lines] == [event.seq for event in store.events()]
    assert (lines[0]["kind"], lines[-1]["kind"]) == ("RunStarted", "RunFinished")
    chosen = fedcore("events", "kept", "--kind", "RoundCompleted").out.splitlines()
    assert [json.loads(line)["round"] for line in chosen] == [1, 2, 3]


def test_a_mistyped_kind_of_event_gets_a_hint(fedcore):
    federation().run()
    ended = fedcore("events", "kept", "--kind", "RoundComplete", "--kind", "ClientFailed")
    assert (ended.status, ended.out) == (0, "")
    assert ended.err == "fedcore: No event is a 'RoundComplete'. Did you mean 'RoundCompleted'?\n"


def test_show_has_the_newest_test_though_it_has_no_loss(fedcore):
    class AccuracyAlone(LocalSGD):
        def test(self, *arguments):
            return results.TestResult(metrics={"accuracy": 0.5})

    class AfterThree:
        def stopping(self, round, store):
            return "enough" if round == 3 else None

    rows = (torch.ones(3, 3), torch.arange(3))
    settings = {"rounds": 9, "test_every": 2, "stopping": AfterThree()}
    federation(task=AccuracyAlone(), test_data=rows, **settings).run()
    shown = fedcore("show", "kept", "--json").json
    assert (shown["rounds"], shown["metrics"]["test"]) == (3, {"accuracy": 0.5})


def test_following_lasts_until_the_run_ends(fedcore, monkeypatch):
    monkeypatch.setattr("fedcore.cli.events._START_SECONDS", 600)

    def slow(outputs, targets):
        time.sleep(0.05)
        return cross_entropy(outputs, targets)

    thread = threading.Thread(target=federation(loss=slow).run)
    thread.start()
    followed = fedcore("events", "kept", "--follow")
    thread.join()
    assert followed == fedcore("events", "kept")
    assert "RunFinished" in followed.out


def test_show_names_the_straggler_and_the_failing_client(fedcore):
    def uneven(outputs, targets):
        time.sleep({9: 0.3}.get(len(targets), 0))
        return cross_entropy(outputs, targets) * (1 // (len(targets) - 2))

    federation(loss=uneven, rows=(3, 9, 3, 2), rounds=2).run()
    shown = fedcore("show", "kept", "--json").json
    assert (shown["status"], shown["rounds"], shown["updates"]) == ("completed", 2, 6)
    assert shown["stragglers"][0]["client"] == "site 1"
    assert sum(shown["phases"].values()) >= 0.6
    assert [(p["kind"], p["count"]) for p in shown["problems"]] == [("ClientFailed", 2)]
    text = fedcore("show", "kept").out
    assert "site 1" in text.split("Stragglers")[1]
    assert "site 3: ZeroDivisionError" in text


def test_show_gives_an_errors_cause_and_blames_no_client_for_its_workers_start(fedcore):
    def loss(outputs, targets):
        time.sleep({9: 0.3}.get(len(targets), 0))
        if len(targets) == 2:
            raise OSError("the disk is full\nSee the manual.")
        return cross_entropy(outputs, targets)

    federation(loss=loss, rows=(9, 3, 3, 2), rounds=1).run()
    shown = fedcore("show", "kept", "--json").json
    assert "site 0" not in [each["client"] for each in shown["stragglers"]]
    assert [each["latest"] for each in shown["problems"]] == ["site 3: OSError: the disk is full"]


@pytest.mark.parametrize("name", ["events", "show", "export", "verify"])
def test_a_folder_without_a_run_is_bad_input(fedcore, name):
    refused = fedcore(name, "nowhere")
    assert refused.status == 2
    assert "nowhere" in refused.err
    assert not Path("nowhere").exists()


def test_an_export_has_the_final_weights_and_loads_strictly(fedcore, run):
    result = run("--model", "cnn", "--rounds", 2, "--cohort", 1, "--run-dir", "kept", "--json").json
    weights = load_file(fedcore("export", "kept", "--json").json["path"])
    assert weights_sha256(weights) == result["weights_sha256"]
    cnn((1, 8, 8), 10).load_state_dict(weights, strict=True)
    best = fedcore("export", "kept", "best.safetensors", "--round", "best", "--json").json
    assert best["round"] == result["best"]["round"]
    assert "is not kept" in fedcore("export", "kept", "--round", 9).err


def test_an_export_takes_its_path_after_a_flag_and_predicts_from_its_folder(fedcore, run):
    run("--rounds", 1, "--run-dir", "kept")
    assert fedcore("export", "kept", "--round", "best", "shipped").status == 0
    assert len(Predictor("shipped").predict(torch.zeros(2, 8, 8))) == 2
    assert "kept/model.safetensors does not exist" in fedcore("predict", "kept", "rows.csv").err


def test_a_tilde_means_the_home_folder_throughout(fedcore, run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    Path("tiny.toml").write_text("rounds = 1")
    assert run("--rounds", 1, "--run-dir=~/kept", "--profile").status == 0
    fedcore("export", "~/kept")
    fedcore("export", "~/kept", "~/mine.safetensors")
    fedcore("bench", "tiny.toml", *QUICK, "--no-plots", "--out=~/sweep")
    for path in ("kept/trace.json", "kept/model.safetensors", "mine.safetensors"):
        assert (home / path).is_file()
    assert (home / "sweep/results.md").is_file()
    assert not Path("~").exists()
    assert Predictor("~/mine.safetensors").preprocessing.input_shape == (1, 8, 8)


def test_an_export_has_every_name_of_a_tied_tensor(fedcore):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return model

    trained = federation(tied()).run().model
    assert fedcore("export", "kept", "-o", "tied.safetensors").status == 0
    loaded = tied()
    loaded.load_state_dict(load_file("tied.safetensors"), strict=True)
    assert weights_sha256(loaded.state_dict()) == weights_sha256(trained.state_dict())
    assert "weights alone" in fedcore("predict", "tied.safetensors", "rows.csv").err


def test_an_export_of_a_table_predicts_on_new_rows(fedcore):
    rows = [f"{1000 + n},{'abc'[n % 3]},{'high' if n > 60 else 'low'}" for n in range(120)]
    Path("table.csv").write_text("\n".join(["level,site,outcome", *rows]))
    Path("new.csv").write_text("level,site\n1115,a\n1003,c\n")
    options = ["--label", "outcome", "--clients", 2, "--rounds", 5, "--workers", 0]
    assert fedcore("run", "--data", "table.csv", *options, "--run-dir", "kept").status == 0
    fedcore("export", "kept", "model.safetensors")
    assert fedcore("predict", "model.safetensors", "new.csv") == (0, "high\nlow\n", "")
    assert Predictor("model.safetensors").predict([{"site": "b", "level": 1001}]) == ["low"]


def test_regression_predicts_in_the_labels_own_units(fedcore):
    Path("table.csv").write_text("x,y\n" + "".join(f"{n},{500 + 2.5 * n}\n" for n in range(200)))
    options = ["--label", "y", "--clients", 2, "--workers", 0, "--model", "linear", "--json"]
    result = fedcore("run", "--data", "table.csv", *options, "--run-dir", "kept").json
    assert result["metrics"]["accuracy"] is None
    predictor = Predictor(fedcore("export", "kept", "--json").json["path"])
    assert predictor.predict([{"x": 40}]) == pytest.approx([600], rel=0.03)


def test_an_export_never_runs_the_code_that_it_names(fedcore, run):
    run("--rounds", 1, "--run-dir", "kept", "--model", "fedcore.training:linear")
    path = fedcore("export", "kept", "--json").json["path"]
    assert "--model module:function" in fedcore("predict", path, "rows.csv").err
    assert len(Predictor(path, "fedcore.training:linear").predict(torch.zeros(2, 8, 8))) == 2


class Versioned(nn.Sequential):
    def __init__(self, version=1):
        super().__init__(nn.Flatten(), nn.Linear(64, 10))
        self.version = version

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


def test_a_predictor_loads_a_models_extra_state(fedcore, run):
    run("--rounds", 1, "--run-dir", "kept", "--model", f"{__name__}:Versioned")
    predictor = Predictor(fedcore("export", "kept", "--json").json["path"], Versioned(version=0))
    assert predictor.model.version == 1


def test_damage_is_found_and_resuming_says_that_it_fell_back(fedcore, run):
    whole = run("--rounds", 3, "--run-dir", "kept", "--json").json
    assert fedcore("verify", "kept").status == 0
    for path in Path("kept").glob("*/**/*0003*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-1])
            damaged = path
    verdict = fedcore("verify", "kept")
    assert verdict.status == 1
    assert damaged.name in verdict.out
    resumed = fedcore("run", "--run-dir", "kept", "--json")
    assert "round 3 is damaged, so recovery fell back" in resumed.err
    assert resumed.json["weights_sha256"] == whole["weights_sha256"]
