import math
import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore import events, open_run
from fedcore.stores import Store, folder
from fedcore_adapters.dashboard.series import Series
from tests import small
from tests.adapters.dashboard.runs import MARKUP, forged, line, played, summary, watching


def test_it_agrees_with_the_log(finished):
    with watching(finished) as client, open_run(finished) as store:
        answer = summary(client)
        assert line(answer, "accuracy") == store.series("accuracy")
        assert line(answer, "loss", "train") == store.series("loss", "train")
        sent = sum(update.bytes for update in store.events(events.UpdateAccepted))
        reason = store.last(events.UpdateRejected).reason
    assert (answer["state"], answer["completed"]) == ("completed", 3)
    assert answer["total"]["bytes"] == line(answer, "Uploaded", "total")[3] == sent
    assert line(answer, "Updates left out", "clients") == {1: 1, 2: 2, 3: 1}
    assert [each["round"] for each in answer["checkpoints"]] == [3, 2]
    assert {(each["round"], each["who"], each["reason"]) for each in answer["incidents"]} == {
        *((round, "spoiled", reason) for round in (1, 2, 3)),
        (2, "<script>", f"ValueError: {MARKUP}"),
    }


def test_a_run_in_memory_is_watched_through_its_store():
    store = small.federation().run().store
    with watching(store) as client:
        assert line(summary(client), "loss") == store.series("loss")


def test_a_long_run_gives_a_small_answer_that_keeps_its_spike_and_its_gap(long_run):
    with watching(long_run) as client:
        answer, close = summary(client), summary(client, first=4300, last=4400, round=4321)
        assert len(client.get("summary").content) < 60_000
    loss = line(answer, "loss")
    assert (loss[4321], loss[7777], loss[10_000]) == (50, None, 1e-4)
    assert list(line(close, "loss")) == list(range(4300, 4401))
    assert [column["round"] for column in close["timeline"]["columns"]] == list(range(4312, 4322))
    assert (answer["clients"][0]["name"], answer["clients"][0]["straggled"]) == ("slow", 9999)
    assert answer["privacy"] == {"epsilon": 2.5, "delta": 1e-6}


def test_only_news_is_read(tmp_path, monkeypatch):
    with forged(tmp_path) as log, watching(tmp_path) as client:
        version = summary(client)["version"]
        read, query = [], Store.events
        monkeypatch.setattr(Store, "events", lambda *a, **k: read.extend(r := query(*a, **k)) or r)
        assert client.get("summary", params={"version": version}).status_code == 204
        assert read == []
        log.commit(*played(2, {"a": 1}, loss=0.5))
        assert line(summary(client, version=version), "loss")[2] == 0.5


def test_an_abandoned_attempt_vanishes_but_its_privacy_stays_spent(tmp_path):
    with forged(tmp_path) as log, watching(tmp_path) as client:
        before = summary(client)
        log.commit(
            *played(2, {"ghost": 1}, ghostly=1.0),
            events.CheckpointSaved(1, "ghost", round=2),
            events.RoundStarted(1, round=3),
            events.UpdateRejected("ghost", "ghost", round=3),
            events.PrivacySpent(3.0, 1e-5, round=3),
        )
        assert "ghost" in str(summary(client))
        log.abandon_after(1)
        after = summary(client)
    assert "ghost" not in str(after)
    assert (after["total"], after["completed"]) == (before["total"], 1)
    assert after["privacy"]["epsilon"] == 3


def test_a_killed_run_is_told_from_a_running_one(tmp_path):
    with forged(tmp_path), watching(tmp_path) as client:
        with folder.locked(tmp_path):
            assert summary(client)["state"] == "running"
        assert summary(client)["state"] == "interrupted"


def test_a_folder_may_come_go_and_hold_another_run(tmp_path):
    path = tmp_path / "run"
    with watching(path) as client:
        for rounds in (2, 1):
            assert summary(client)["state"] == "waiting"
            assert not path.exists()
            small.federation(run_dir=path, rounds=rounds).run()
            assert summary(client)["completed"] == rounds
            shutil.rmtree(path)


def test_damage_is_named(finished, tmp_path):
    path = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("log.*"))
    (path / folder.LOG).write_bytes(b"not a database" * 100)
    with watching(path) as client:
        response = client.get("summary")
    assert (response.status_code, "is damaged" in response.text) == (503, True)


def test_of_many_clients_and_metrics_the_ones_that_matter_are_shown(tmp_path):
    seconds = dict.fromkeys(range(3000), 1.0) | {1234: 9.0}
    *turns, done = played(2, seconds, **{f"m{n}": 1.0 for n in range(500)})
    with forged(tmp_path) as log, watching(tmp_path) as client:
        log.commit(*turns, events.UpdateRejected("late", "too late", round=2, time=done.time), done)
        answer, chosen = summary(client), summary(client, match="M499")
    statuses = {lane["client"]: lane["turns"][0]["status"] for lane in answer["timeline"]["lanes"]}
    assert (len(statuses), statuses["1234"], statuses["late"]) == (24, "straggled", "rejected")
    assert len(answer["charts"]) <= 20
    assert line(chosen, "m499") == {2: 1}


@settings(max_examples=30)
@given(st.integers(1, 3000), st.dictionaries(st.integers(1, 3000), st.floats(), max_size=5))
def test_an_outline_keeps_the_ends_and_the_extremes(length, odd):
    values = {round: odd.get(round, math.sin(round)) for round in range(1, length + 1)}
    series = Series()
    for point in values.items():
        series.put(*point)
    outline = dict(series.outline(0, length))
    assert {1, length} <= outline.keys()
    assert len(outline) <= 602
    assert all(repr(value) == repr(values[round]) for round, value in outline.items())
    kept, whole = (list(filter(math.isfinite, each.values())) for each in (outline, values))
    assert (min(kept, default=0), max(kept, default=0)) == (
        min(whole, default=0),
        max(whole, default=0),
    )
    assert (len(kept) < len(outline)) == (len(whole) < length)
