import csv
import math
import os
import sys

import httpx
import pytest
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.parser import text_string_to_metric_families

from fedcore import events
from fedcore.errors import InvalidInput, MissingExtra
from fedcore.harness.registry import build
from fedcore_adapters.trackers import CSV, JSONLines, MLflow, Prometheus, TensorBoard, WandB
from tests import small
from tests.adapters.trackers.kinds import KINDS

AWKWARD = ["=1+1", "a;=2", 'b;"@x', "c\n-3", "d,e\t+4", "007", "../up", "f//g", "f/_/g", "é" * 100]


@pytest.fixture(scope="module")
def told():
    """Tells a tracker of a real start, and of one round with these metrics."""
    started = small.federation(rounds=1).run().store.last(events.RunStarted)

    def tell(tracker, *before, **metrics):
        done = events.RoundCompleted({"train": metrics}, round=1, time=started.time + 1)
        for event in (started, *before, done, events.RunFinished("completed", time=done.time)):
            tracker(event)

    return tell


def scraped(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


@pytest.mark.parametrize("kind", ["csv", "jsonl", "tensorboard", "mlflow"])
def test_no_name_or_value_is_lost_or_merged(told, tmp_path, kind):
    make, read = KINDS[kind]
    numbered = {name: number for number, name in enumerate(AWKWARD)}
    before = events.PrivacySpent(1.5, 1e-5), events.SettingChanged("lr", 0.25)
    told(make(tmp_path), *before, events.UpdateRejected("a", ""), loss=math.nan, **numbered)
    found = {name: value for name, ((_, value),) in read(tmp_path).items()}
    assert math.isnan(found.pop("train/loss"))
    assert sorted(v for k, v in found.items() if k.startswith("train/")) == [*numbered.values()]
    assert [found[k] for k in ("privacy/epsilon", "settings/lr", "run/rejected")] == [1.5, 0.25, 1]


@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula_however_a_spreadsheet_splits_the_file(told, tmp_path, separator):
    told(CSV(tmp_path / "m.csv"), **dict.fromkeys(AWKWARD, 1.0))
    with (tmp_path / "m.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter=separator))
    assert len(rows) == 1 + len(AWKWARD) + 5
    assert [cell for row in rows for cell in row if cell.lstrip('" ')[0] in "=+-@"] == []


def test_prometheus_is_scraped_and_counts_a_resumed_run_once(tmp_path):
    for rounds in (2, 5):
        tracker = Prometheus(textfile=tmp_path / "run.prom")
        settings = {"rounds": rounds, "test_every": 2, "run_dir": tmp_path / "run"}
        store = small.federation(subscribers=[tracker], **settings).run().store
    server, thread = start_http_server(0, "127.0.0.1", tracker.registry)
    try:
        url = f"http://127.0.0.1:{server.server_port}/metrics"
        found = scraped(httpx.get(url, timeout=60, trust_env=False).text)
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    assert found == scraped((tmp_path / "run.prom").read_text())
    assert (found["fedcore_round",], found["fedcore_running",]) == (5, 0)
    assert found["fedcore_updates_total", "accepted"] == 20
    assert found["fedcore_metric", "loss", "test"] == store.find_metric("loss", 5)


def test_prometheus_keeps_any_name_as_a_label(told, tmp_path):
    told(Prometheus(textfile=tmp_path / "run.prom"), **dict.fromkeys(AWKWARD, 2.0))
    found = scraped((tmp_path / "run.prom").read_text(encoding="utf-8"))
    assert all(found["fedcore_metric", *sorted([name, "train"])] == 2 for name in AWKWARD)


def test_prometheus_follows_a_new_length_and_takes_no_failed_test_for_an_update(told):
    failures = (events.ClientFailed("a", "", split) for split in ("train", "test"))
    told(tracker := Prometheus(), events.RunConfigured(1, {"rounds": 7}), *failures)
    value = tracker.registry.get_sample_value
    assert value("fedcore_rounds_planned") == 7
    assert value("fedcore_updates_total", {"outcome": "failed"}) == 1
    assert events.RunConfigured in tracker.subscription.kinds


def test_bad_settings_are_refused_at_once_and_nothing_is_touched(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    Prometheus(registry := CollectorRegistry())
    for make, words in (
        (lambda: CSV(notes), "holds something else"),
        (lambda: JSONLines(notes), "holds something else"),
        (lambda: CSV(tmp_path), "is not a file"),
        (lambda: CSV(notes / "m.csv"), "is not a folder"),
        (lambda: TensorBoard(notes), "is not a folder"),
        (lambda: WandB(tmp_path, project=""), "project must be"),
        (lambda: WandB(tmp_path, project="a/b"), "project"),
        (lambda: MLflow("nowhere://x"), "tracking_uri"),
        (lambda: Prometheus(prefix="a-b"), "prefix"),
        (lambda: Prometheus(registry), "another prefix"),
    ):
        with pytest.raises(InvalidInput, match=words):
            make()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("tracker", "module"),
    [
        (MLflow, "mlflow"),
        (Prometheus, "prometheus_client"),
        (TensorBoard, "tensorboard"),
        (WandB, "wandb"),
    ],
)
def test_a_missing_library_names_the_extra(monkeypatch, tracker, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtra, match=r'pip install ".\[trackers\]"'):
        tracker()


def test_error_reporting_is_off_unless_the_host_turns_it_on(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    WandB(tmp_path)
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


@pytest.mark.parametrize(
    ("piece", "tracker"),
    [
        ({"name": "csv", "path": "m.csv"}, CSV),
        ({"name": "jsonl", "path": "m.jsonl"}, JSONLines),
        ({"name": "mlflow", "tracking_uri": "mlruns"}, MLflow),
        ({"name": "prometheus", "textfile": "run.prom"}, Prometheus),
        ({"name": "tensorboard", "run_name": "a"}, TensorBoard),
        ("wandb", WandB),
    ],
)
def test_an_experiment_file_names_it(piece, tracker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert type(build("subscribers", piece, tmp_path)) is tracker
