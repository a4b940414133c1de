"""Several runs on one page."""

import re
import shutil
import statistics

import pytest
import torch

from fedcore import events, open_run
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, bench
from fedcore.stores import folder
from fedcore.training import mlp
from fedcore_adapters.dashboard import Dashboard, reader
from tests import small
from tests.adapters.dashboard.runs import forged, played, summary, tiles, visiting, watching
from tests.compatibility.conftest import RELEASED


def curves(answer, title):
    (chart,) = (chart for chart in answer["charts"] if chart["title"] == title)
    return {key: {point[0]: point[1:] for point in line} for key, line in chart["lines"].items()}


def numbers(text):
    return [float(each) for each in re.findall(r"\d+\.\d+", text)]


def test_a_sweep_shows_what_differs_with_the_mean_and_spread_of_its_report(browser, sweep):
    path, report = sweep
    with visiting(browser, path):
        rows = browser.rows("#runs")
        assert list(rows[0])[3:] == ["lr", "Seeds", "Rounds"]
        assert [(row["lr"], row["Seeds"]) for row in rows] == [("0.02", "012"), ("0.2", "012")]
        browser.hover("#charts .plot", 0.99)
        for row, tip, wanted in zip(rows, browser.texts("#tip .key b"), report.rows, strict=True):
            final = wanted.figures["final"]
            assert row["Last test accuracy"] == tip
            assert numbers(tip) == pytest.approx([final.mean, final.std], abs=0.006)
        assert browser.box("#charts .band")["height"] > browser.box("#charts .curve")["height"]

        browser.click("#runs input")
        browser.until(lambda: len(browser.texts("#charts .card:first-child .curve")) == 1)
        assert browser.value("[...runs.querySelectorAll('input')].map((box) => box.checked)") == [
            False,
            True,
        ]
        browser.click("#runs tr:last-child a:last-child")
        browser.wait_for("#about", "seed 2")
        assert tiles(browser)["Learning rate"][0] == "0.2"
        browser.post("/back")
        browser.until(lambda: len(browser.texts("#charts .card:first-child .curve")) == 1)


def test_a_fork_is_drawn_from_where_it_branches(browser, family):
    with browser.as_phone(), visiting(browser, [family / "parent", family / "fork"]) as client:
        assert browser.value("document.documentElement.scrollWidth") == 360
        parent, fork = browser.rows("#runs")
        assert (parent["lr"], fork["lr"]) == ("0.1", "0.5")
        assert fork["commands"] == "round 3: forked from parent, without c0"
        whole, branch = (browser.box(f"#charts .colour-{n} .curve") for n in (0, 1))
        assert (branch["left"] - whole["left"]) / whole["width"] == pytest.approx(1 / 5, abs=0.02)
        lines = curves(summary(client), "test loss")
        assert lines["fork"][2] == lines["parent"][2]
        assert min(curves(summary(client, show="fork"), "test loss")["fork"]) == 1


def test_each_point_of_an_unfinished_sweep_is_the_mean_of_the_seeds_that_reached_it(tmp_path):
    def run(seed, rounds):
        small.federation(seed=seed, rounds=rounds, run_dir=tmp_path / f"runs/seed{seed}").run()
        with open_run(tmp_path / f"runs/seed{seed}") as store:
            return store.series("loss")

    with watching(tmp_path) as client:
        assert summary(client)["state"] == "waiting"
        losses = [run(0, 3), run(1, 3)]
        with forged(path := tmp_path / "runs/seed2", seed=2) as log, open_run(path) as store:
            log.commit(*played(2, {"c0": 1}, loss=7.0))
            losses.append(store.series("loss") | {2: 7.0})
            answer = summary(client)
    (line,), (group,) = curves(answer, "test loss").values(), answer["groups"]
    for round in (1, 2, 3):
        values = [each[round] for each in losses if round in each]
        wanted = [statistics.mean(values), statistics.stdev(values), len(values)]
        assert line[round] == pytest.approx(wanted)
    assert (group["label"], group["figures"][1]) == ("seed*", pytest.approx(line[3]))


def test_runs_that_are_not_known_to_be_alike_are_not_averaged(tmp_path):
    other = small.clients() | {"c0": small.clients(5)["c4"]}
    small.federation(rounds=1, run_dir=tmp_path / "a").run()
    small.federation(rounds=1, run_dir=tmp_path / "b", clients=other).run()
    stores = [small.federation(rounds=1, seed=seed).run().store for seed in (1, 2)]
    with watching([tmp_path / "a", tmp_path / "b", *stores]) as client:
        answer = summary(client)
    assert [group["label"] for group in answer["groups"]] == ["a", "b", "run 3", "run 4"]
    assert answer["differing"] == ["clients' data"]


def test_unlike_old_damaged_and_missing_runs_share_a_page(browser, finished, tmp_path):
    small.federation(tester=None, rounds=1, run_dir=tmp_path / "untested").run()
    shutil.copytree(RELEASED / "experiment", tmp_path / "old")
    shutil.copytree(finished, tmp_path / "damaged", ignore=shutil.ignore_patterns("log.*"))
    (tmp_path / "damaged" / folder.LOG).write_bytes(b"not a database" * 100)
    names = ("untested", "old", "damaged", "missing")
    with visiting(browser, [tmp_path / name for name in names]):
        rows = [(r["Run"], r["Last test accuracy"], r["Rounds"]) for r in browser.rows("#runs")]
        assert rows == [("untested", "\u2013", "1"), ("old", "1", "5")]
        damaged, missing = browser.texts("#runs p")
        assert ("is damaged" in damaged, missing.split()) == (True, ["waiting", "missing"])


def test_the_answer_is_bounded_and_says_what_it_leaves_out(browser, sweep, monkeypatch):
    monkeypatch.setattr(reader, "_RUNS", 4)
    monkeypatch.setattr(reader, "_READING_SECONDS", 0)  # It gets there even on a slow disk.
    with visiting(browser, sweep[0]) as client:
        assert browser.texts(".notice")[0].startswith("2 more runs not compared")
        known = {"version": summary(client)["version"]}
        assert client.get("summary", params=known).status_code == 204


def sized_by_the_seed(input_shape, outputs):
    return mlp(input_shape, outputs, hidden=[int(torch.randint(2, 99, ()))])


def test_what_a_sweep_varies_is_a_difference_and_what_follows_its_seeds_is_none(tmp_path):
    model = f"{__name__}:sized_by_the_seed"
    quick = {"model": model, "rounds": 1, "workers": 0, "task": {"batch_size": 2000}}
    cases = {"usual": {}, "other": {"baseline": True, "data.clients": 2}}
    bench(
        Experiment.of({**quick, "sweep": {"cases": cases, "seeds": [0, 1]}}), tmp_path, plots=False
    )
    with watching(tmp_path) as client:
        answer = summary(client)
    other, usual = (
        dict(zip(answer["differing"], g["settings"], strict=True)) for g in answer["groups"]
    )
    assert (other["baseline"], other["clients"], usual["clients"]) == ("True", "2", "10")
    assert "parameters" not in other


def test_a_stream_is_of_the_run_that_is_named(family):
    with watching(family) as client, open_run(family / "steered") as store:
        text = client.get("events?run=steered&kind=RoundCompleted").text
        assert text.count("data: ") == store.count(events.RoundCompleted) == 4
        for route in ("events", "events?run=../parent", "summary?run=other"):
            response = client.get(route)
            assert (response.status_code, "fork, parent, steered" in response.text) == (400, True)


@pytest.mark.parametrize("runs", [[], 3, ["runs/a", None]])
def test_what_is_no_run_is_refused(runs):
    with pytest.raises(InvalidInput, match="run folder"):
        Dashboard(runs)
