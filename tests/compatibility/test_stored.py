"""What release 0.1.0 stored opens whole, and its runs go on to the weights that it reached."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from fedcore import events, open_run
from fedcore.errors import RunMismatch
from fedcore.harness import Experiment, Predictor, export, federation
from fedcore.stores import verify
from fedcore_adapters.http import Credentials
from tests.compatibility import deployment, programs
from tests.compatibility.conftest import RELEASED


def assert_resumed(result, expected):
    assert (result.reason, result.rounds) == ("completed", programs.ROUNDS)
    starts = result.store.events(events.RunStarted)
    assert [start.round for start in starts] == [0, programs.HALFWAY]
    assert not result.store.events(events.UnknownEvent, events.ClientFailed, events.UpdateRejected)
    # Other hardware may round differently.
    torch.testing.assert_close(result.weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", programs.RUNS)
def test_a_half_finished_run_goes_on(name, stored):
    folder = stored(f"runs/{name}")
    assert verify(folder).problems == []
    result = programs.federation(run_dir=folder, **programs.RUNS[name]()).run()
    expected = load_file(RELEASED / "runs" / f"{name}.safetensors")
    if name.endswith("-dp"):  # Keyed noise follows from every bit of the sum, so rounding moves it.
        assert [each.details["releases"] for each in result.store.events(events.PrivacySpent)] == [
            *range(1, programs.ROUNDS + 1)
        ]
        noisy = dict(result.weights)
        torch.testing.assert_close(noisy, expected, atol=0.5, rtol=0)
        expected = noisy
    assert_resumed(result, expected)


@pytest.mark.parametrize("name", [name for name in programs.RUNS if not name.endswith("-dp")])
def test_a_half_finished_run_is_forked(name, stored):
    parent = programs.federation(run_dir=stored(f"runs/{name}"), **programs.RUNS[name]())
    expected = load_file(RELEASED / "runs" / f"{name}.safetensors")
    for at in (0, programs.HALFWAY):
        result = parent.fork(at).run()
        assert (result.reason, result.warnings) == ("completed", ())
        torch.testing.assert_close(result.weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["fedavg", "fedadam-ema", "scaffold", "fedbuff", "fedper"])
def test_a_run_is_replayed_even_where_the_hardware_rounds_otherwise(name, stored):
    model, folder = programs.net(), stored(f"runs/{name}")
    model[0].weight.data += 1e-7
    found = programs.federation(run_dir=folder, model=model, **programs.RUNS[name]()).replay()
    assert (found.first_difference, found.rounds) == (None, range(1, programs.HALFWAY + 1))
    assert "by rounding alone" in found.cause


def test_a_fork_refuses_other_starting_weights_than_those_that_were_not_kept(stored):
    model = programs.net()
    next(model.parameters()).data += 0.1
    parent = programs.federation(run_dir=stored("runs/fedavg"), model=model, cohort=3)
    assert parent.replay().first_difference == 1
    with pytest.raises(RunMismatch, match="round 1 comes out differently"):
        parent.fork(0).run()


def test_a_remote_copy_is_restored(stored, tmp_path):
    places = {"run_dir": tmp_path / "run", "storage": str(stored("remote"))}
    result = programs.federation(**places, **programs.RUNS["scaffold"]()).run()
    assert_resumed(result, load_file(RELEASED / "runs" / "scaffold.safetensors"))


def test_sites_come_back_with_their_credentials_and_their_state(stored):
    credentials, states = Credentials(stored("credentials")), stored("site-state")
    credentials.issue(sites=["new"])
    settings = programs.SERVED["scaffold"]()
    expected = programs.federation(**settings).run().weights
    tls = {"certificate": credentials.certificate, "client_ca": credentials.ca}
    serving = deployment.coordinating(
        {"run_dir": stored("served"), **settings}, credentials.tokens, **tls
    )

    def options(site):
        return {"bundle": credentials.bundle(site), "state_dir": states / site}

    with serving as (url, run), ThreadPoolExecutor() as pool:
        sites = pool.submit(deployment.join_all, url, settings, options)
        result = run.run()
        assert sites.result() == {result.weights_sha256}
    assert_resumed(result, expected)
    assert result.metrics["train"]["turns"] == programs.ROUNDS
    assert json.loads(credentials.tokens.read_text())["sites"]["revoked"] is None


@pytest.mark.parametrize("anew", [False, True])
def test_an_export_predicts_with_its_preprocessing(anew, stored, tmp_path):
    expected = json.loads((RELEASED / "export" / "expected.json").read_text())
    path = export(stored("experiment"), tmp_path / "anew").path if anew else RELEASED / "export"
    predictor, rows = Predictor(path), RELEASED / "patients.csv"
    outputs = predictor.model(predictor.preprocessing.encode_file(rows))
    torch.testing.assert_close(outputs, torch.tensor(expected["outputs"]))
    assert predictor.predict_file(rows) == expected["labels"]


def test_an_experiment_is_extended(stored, tmp_path):
    table = json.loads((RELEASED / "export" / "expected.json").read_text())["experiment"]
    shutil.copy(RELEASED / "patients.csv", tmp_path)
    longer = Experiment.of({**table, "rounds": 7, "folder": str(tmp_path)})
    result = federation(longer, run_dir=(folder := stored("experiment"))).run()
    torch.testing.assert_close(result.weights, federation(longer).run().weights, atol=1e-4, rtol=0)
    with open_run(folder) as store:
        assert [start.round for start in store.events(events.RunStarted)] == [0, 5]
