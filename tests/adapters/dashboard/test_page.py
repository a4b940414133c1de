"""The page of one run, in a real browser."""

import csv
import shutil

import pytest

from fedcore import events, open_run
from fedcore.analytics import Describe, Study
from tests import small
from tests.adapters.dashboard.browser import ENTER, LEFT, TAB
from tests.adapters.dashboard.runs import (
    MARKUP,
    WARDS,
    forged,
    played,
    tiles,
    troubled_run,
    visiting,
    watching,
)
from tests.compatibility.conftest import RELEASED

FAILURE = 'Traceback (most recent call last):\n  File "t.py", line 1, in train\n    go()\n'


def timeline(browser):
    return [int(text.replace(",", "")) for text in browser.texts("#timeline .heading b")]


def shown_rounds(browser):
    return tuple(map(int, browser.value("[first.placeholder, last.placeholder]")))


def test_a_run_appears_as_it_happens_with_its_text_as_text(browser, tmp_path):
    with visiting(browser, tmp_path / "run") as client:
        assert browser.texts("#state") == ["waiting"]
        store = troubled_run(tmp_path / "run").store
        browser.wait_for("#state", "completed")
        browser.hover("#timeline .trouble.failed")
        assert MARKUP in browser.texts("#tip")[0]
        fetched = browser.value("performance.getEntriesByType('resource').map((r) => r.name)")
    assert {name.partition("?")[0] for name in fetched} == {f"{client.base_url}summary"}
    assert browser.texts("#timeline .client") == ["<script>", "a", "b", "spoiled"]
    assert browser.texts(".trouble.failed") == [f"ValueError: {MARKUP}"]
    assert browser.texts(".trouble.rejected") == [store.last(events.UpdateRejected).reason] * 3
    assert MARKUP in browser.texts(".charts h2")
    assert browser.value("[window.ran, document.images.length]") == [None, 0]
    warned = [f"{w.code}round {w.round}{w.message}" for w in store.warnings()]
    assert (browser.texts("#warnings .entry"), len(warned)) == (warned, 3)
    figures = tiles(browser)
    assert (figures["Rounds"][0], figures["Updates accepted"][0]) == ("3 / 3", "8")
    accuracy = store.find_metric("accuracy", 3)
    assert float(figures["Test accuracy"][0]) == pytest.approx(accuracy, abs=1e-4)
    browser.wait_for("#state", "offline")


def test_the_best_checkpoint_the_counts_and_each_clients_results(browser, wards):
    with visiting(browser, wards):
        assert tiles(browser)["Best checkpoint"] == ("Round 5", "test accuracy 0.85")
        assert tiles(browser)["Learning rate"][0] == "0.3"
        kept = [row["Round"] for row in browser.rows("#checkpoints")]
        assert kept == [*map(str, range(60, 20, -5)), "5 best"]

        assert tiles(browser)["Updates left out"] == ("61", "61 failed")
        counts = [(r["Client"], r["Failed"], r["Tests failed"]) for r in browser.rows("#clients")]
        none = "\u2013"
        assert counts[:3] == [(WARDS[0], "60", none), (WARDS[1], "1", none), (WARDS[2], none, "6")]

        def results():
            return [(row["test accuracy"], row["Round"]) for row in browser.rows("#results")]

        assert results() == [("0.45", "60"), ("0.35", "60"), ("0.26", "59"), ("0.15", "60")]
        browser.click("#round")
        browser.press("5" + ENTER)
        browser.until(lambda: results() == [("1", "5"), ("0.9", "5"), ("0.8", "5"), ("0.7", "5")])


def test_incidents_are_grouped_show_their_cause_and_follow_the_round(browser, wards):
    with visiting(browser, wards):
        assert browser.texts(".incident .who") == WARDS[2::-1]
        assert browser.texts(".incident .note") == [
            "6 times in rounds 10 to 60",
            "round 2",
            "60 times in rounds 1 to 60",
        ]
        label, keys, answer = browser.texts(".incident summary")
        assert (label, answer) == ("KeyError: 'label'", "ConnectionError: No answer in round 1")
        assert keys.startswith("RuntimeError: Error(s) in loading state_dict for Sequential: Miss")

        browser.click(".incident summary")
        assert browser.box(".incident pre")["width"] > 0.85 * browser.value("innerWidth")
        assert 'raise KeyError("label")' in browser.texts(".incident [open] pre")[0]

        browser.click(".incident .link")
        browser.wait_for("#incidents h2", "in round 10")
        assert browser.texts(".incident summary") == [
            label,
            "ConnectionError: No answer in round 10",
        ]
        assert timeline(browser)[-1] == 10


def test_a_traceback_a_tooltip_and_the_focus_survive_news(browser, tmp_path):
    def fail(round, client, error):
        *turns, done = played(round, {"a": 1}, loss=1 / round)
        log.commit(*turns, events.ClientFailed(client, FAILURE + error, round=round), done)

    with forged(tmp_path) as log:
        fail(2, "b", "OSError: disk 2")
        with visiting(browser, tmp_path):
            browser.click(".incident summary")
            browser.hover("#charts .plot", 0.01)
            (tip,) = browser.texts("#tip:not([hidden])")
            fail(3, "b", "OSError: disk 3")
            fail(4, "c", "KeyError: 'x'")
            browser.wait_for(".incident", "KeyError")
            assert browser.texts(".incident [open] summary") == ["OSError: disk 2"]
            assert browser.value("document.activeElement.textContent") == "OSError: disk 2"
            assert browser.texts("#tip:not([hidden])") == [tip]
            assert tip.startswith("Round 1")

            browser.click("#round")
            browser.press("2")  # It is still being typed when recovery voids the later rounds.
            log.abandon_after(1)
            browser.wait_for("#tiles b", "1 / 10,000")
            assert browser.value("document.activeElement.value") == "2"
            assert "OSError" not in browser.texts("main")[0]


def test_start_up_time_is_nobodys_fault_and_a_round_has_one_duration(browser, tmp_path):
    with forged(tmp_path) as log:
        log.commit(
            *played(2, {"first": 9, "a": 1, "b": 1, "slow": 3}, loss=1.0),
            events.RoundTimed({"train": 9.0, "checkpoint": 3.0}, round=2),
        )
    with visiting(browser, tmp_path):
        slow = {row["Client"]: (row["Slow"], row["Mean time"]) for row in browser.rows("#clients")}
        assert (slow["slow"], slow["first"]) == (("1", "3 s"), ("\u2013", "\u2013"))
        browser.hover(".lane:nth-last-child(2) .turn")
        assert browser.texts("#tip .key") == ["worker starting: 9 s, 1 kB"]
        assert browser.texts("#timeline .heading .note")[-1] == "12 s"
        assert "round 12 s" in browser.texts("#charts .key")


def test_ten_thousand_rounds_make_a_small_page_that_zooms(browser, long_run):
    with visiting(browser, long_run):
        assert browser.value("document.querySelectorAll('*').length") < 2000
        assert tiles(browser)["Privacy spent"][0] == "ε = 2.5"
        assert len(browser.texts(".turn.straggled")) == 10
        slow, usual = (browser.box(f".turn.{kind}")["width"] for kind in ("straggled", "accepted"))
        assert slow / usual == pytest.approx(4 / 1.2, rel=0.1)

        browser.drag("#charts .plot", 0.4, 0.6)
        browser.until(lambda: shown_rounds(browser) != (1, 10_000))
        assert shown_rounds(browser) == pytest.approx((4000, 6000), abs=60)
        assert timeline(browser)[-1] == shown_rounds(browser)[1]

        browser.click("#client")
        browser.press("c9876")
        browser.until(lambda: [row["Client"] for row in browser.rows("#clients")] == ["c9876"])


def test_the_keyboard_zooms_and_chooses_a_round(browser, wards):
    with visiting(browser, wards):
        while browser.value("document.activeElement.className") != "plot":
            browser.press(TAB)
        browser.press(LEFT * 3)
        browser.until(lambda: timeline(browser)[-1] == 57)
        assert browser.texts("#tip > b") == ["Round 57"]
        browser.press("++")
        browser.until(lambda: shown_rounds(browser) == (45, 60))
        browser.press("-")
        browser.until(lambda: shown_rounds(browser) == (30, 60))
        browser.press("0")
        browser.until(lambda: (shown_rounds(browser), timeline(browser)[-1]) == ((1, 60), 60))


def test_the_controls_agree_and_a_reload_keeps_the_view(browser, wards):
    with visiting(browser, wards):
        for _ in range(2):
            browser.click("#round")
            browser.press("20" + ENTER)
            browser.until(lambda: timeline(browser)[-1] == 20)
            browser.click("#latest")
            browser.until(lambda: timeline(browser)[-1] == 60)

        browser.click("#first")
        browser.press("12" + TAB + "30" + ENTER)
        browser.until(lambda: shown_rounds(browser) == (12, 30))
        browser.click("#earlier")
        browser.until(lambda: timeline(browser)[-1] == 29)
        browser.post("/refresh")
        browser.wait_for("#incidents h2", "in round 29")
        assert shown_rounds(browser) == (12, 30)

        browser.click("#unzoom")
        browser.until(lambda: (shown_rounds(browser), timeline(browser)[-1]) == ((1, 60), 60))


def test_a_phone_shows_the_chosen_round_whole_names_and_the_tooltip_of_a_tap(browser, wards):
    cut_short = """[...document.querySelectorAll('.client, .who, td')].filter((node) =>
        node.scrollWidth > node.clientWidth + 1).map((node) => node.textContent)"""
    with browser.as_phone(), visiting(browser, wards, "#round=30"):
        assert browser.value("document.documentElement.scrollWidth") == 360
        assert browser.texts(".heading.chosen b") == ["30"]
        assert 0 < browser.box(".heading.chosen")["left"] < browser.box(".lanes")["right"] - 60
        assert (browser.texts(".client"), browser.value(cut_short)) == (WARDS, [])

        browser.click(".cell.chosen", pointer="touch")
        assert "No answer in round 30" in browser.texts("#tip:not([hidden])")[0]
        assert 0 <= browser.box("#tip")["left"] < browser.box("#tip")["right"] <= 360
        assert browser.box("#round")["top"] >= 0

        browser.click("#charts .plot", 0, pointer="touch")
        browser.wait_for("#incidents h2", "in round 1")
        assert browser.texts("#tip:not([hidden]) > b") == ["Round 1"]


def test_the_hosts_commands_the_model_and_the_learning_rate(browser, family):
    parameters = sum(each.numel() for each in small.net().parameters())
    with visiting(browser, family / "steered"):
        done = [row["The host"] for row in browser.rows("#commands")]
        assert done == ["paused", "set lr = 0.02, rounds = 4", "removed c3", "resumed"]
        assert tiles(browser)["Learning rate"] == ("0.02", "at first 0.1; server 1")
        assert tiles(browser)["Model"] == ("Sequential", f"{parameters} parameters")
    with visiting(browser, family / "fork"):
        forked = {"From round": "3", "The host": "forked from parent, without c0"}
        assert browser.rows("#commands") == [forked]
        assert tiles(browser)["Updates left out"] == ("4", "4 not used")


@pytest.mark.anyio
async def test_a_paused_run_in_memory_shows_before_its_first_round(browser):
    async with small.federation().start(paused=True) as run:
        await run.configure(cohort=2)
        with visiting(browser, run.store):
            browser.wait_for("#state", "paused")
            assert browser.rows("#commands")[-1]["The host"] == "set cohort = 2"
            assert tiles(browser)["Rounds"][0] == "0 / 3"


def test_a_study_shows_its_table(browser, tmp_path):
    for site in ("north", "south"):
        with (tmp_path / f"{site}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["<b>age", "arm"], *((n, "ab"[n % 2]) for n in range(40))])
    tables = {site: tmp_path / f"{site}.csv" for site in ("north", "south")}
    result = Study(Describe(), tables, run_dir=tmp_path / "run").run()
    with visiting(browser, tmp_path / "run"):
        cells = [text.strip() for text in browser.texts("#study :is(th, td)")]
        assert cells == [cell.strip() for row in result.cells() for cell in row]
        assert browser.texts("#study p") == result.notes()
        assert browser.texts(".charts h2") == ["Round time", "Uploaded"]
    file = tmp_path / "run" / "table.json"
    file.write_text(file.read_text().replace('"format":1', '"format":2'))
    with watching(tmp_path / "run") as client:
        assert "from a newer fedcore" in client.get("summary").text


def test_a_run_of_the_first_release_and_a_folder_that_is_no_run(browser, tmp_path):
    with visiting(browser, shutil.copytree(RELEASED / "experiment", tmp_path / "old")):
        assert tiles(browser)["Model"][0] == "mlp"
        assert tiles(browser)["Learning rate"][1] == "not in the log; server 0.05"
    with visiting(browser, tmp_path / "old" / "checkpoints"):
        assert "not a run folder" in browser.texts("#notice")[0]


def test_a_browser_reads_the_stream_once_and_then_stops_reconnecting(browser, finished):
    script = """new Promise((resolve) => {
        const source = new EventSource(arguments[0]), ids = [];
        source.onmessage = (message) => ids.push(Number(message.lastEventId));
        source.onerror = () => source.readyState === EventSource.CLOSED && resolve(ids);
    })"""
    with visiting(browser, finished) as client, open_run(finished) as store:
        ids = browser.value(script, f"{client.base_url}events?kind=RoundCompleted")
        assert ids == [event.seq for event in store.events(events.RoundCompleted)]
