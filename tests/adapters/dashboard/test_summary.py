import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from fedcore import FLTask, events, open_run
from fedcore.schedules import Plateau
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
    assert [each["round"] for each in answer["checkpoints"]["rows"]] == [3, 2]
    assert [
        (each["count"], each["who"], each["cause"]) for each in answer["incidents"]["rows"]
    ] == [
        (1, "<script>", f"ValueError: {MARKUP}"),
        (3, "spoiled", reason),
    ]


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
    worst = answer["clients"]["rows"][0]
    assert (worst["name"], worst["straggled"]) == ("slow", 9999)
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
    statuses = {lane["client"]: lane["turns"][0]["status"] for lane in answer["timeline"]["rows"]}
    assert (len(statuses), statuses["1234"], statuses["late"]) == (24, "straggled", "rejected")
    assert len(answer["charts"]) <= 20
    assert line(chosen, "m499") == {2: 1}


def test_no_client_is_hidden_by_slow_ones_or_by_one_with_ever_new_errors(tmp_path):
    seconds = dict.fromkeys(range(200), 1.0) | {f"slow{n}": 9.0 for n in range(60)}
    with forged(tmp_path) as log, watching(tmp_path) as client:
        for round in (2, 3, 4):
            *turns, done = played(round, seconds)
            errors = [
                events.ClientFailed("noisy", "KeyError: " + "x" * n, "test") for n in range(40)
            ]
            errors += [events.ClientFailed("rare", "OSError: gone")] * (round == 3)
            log.commit(*turns, *(structs.replace(each, round=round) for each in errors), done)
        answer = summary(client)
    assert [each["name"] for each in answer["clients"]["rows"][:3]] == ["rare", "noisy", "slow0"]
    assert "rare" in [lane["client"] for lane in answer["timeline"]["rows"]]
    causes = [each["cause"] for each in answer["incidents"]["rows"]]
    assert ("OSError: gone" in causes, len(causes), answer["incidents"]["of"]) == (True, 30, 41)


def test_a_failed_message_of_a_stage_loses_no_update_that_came_and_none_twice(tmp_path):
    *turns, done = played(2, {"came": 1})
    with forged(tmp_path) as log, watching(tmp_path) as client:
        failures = (events.ClientFailed(c, "gone", round=2) for c in ("came", "lost", "lost"))
        log.commit(*turns, *failures, done)
        answer = summary(client)
    assert answer["total"]["failed"] == line(answer, "Updates left out", "clients")[2] == 1


def test_a_scheduled_rate_is_drawn_as_the_trainer_got_it(tmp_path):
    got = {}

    def train(model, loader, context, betas, lr=0.3):
        got[context.round] = lr
        return small.sgd(model, loader, lr)

    config = {"betas": [0.9, 0.99], "lr": 0.1}
    halving = Plateau("lr", split="train", patience=1, threshold=99)
    settings = {"config": config, "schedules": halving, "rounds": 6, "test_data": None}
    small.federation(task=FLTask(train), run_dir=tmp_path, **settings).run()
    with watching(tmp_path) as client:
        answer = summary(client)
    assert line(answer, "lr", "setting") == got
    assert answer["rate"]["now"] == got[6] < answer["rate"]["given"] == 0.1
    assert ["betas", "[0.9, 0.99]"] in answer["settings"]


@pytest.mark.anyio
async def test_a_rate_is_drawn_through_restarts_and_apart_from_a_metric_of_its_name(tmp_path):
    def train(model, loader, lr):
        small.sgd(model, loader, lr)
        return {"lr": lr}

    def federation(rounds, lr):
        settings = {"config": {"lr": lr}, "rounds": rounds, "test_data": None}
        return small.federation(task=FLTask(train), run_dir=tmp_path, **settings)

    federation(2, 0.5).run()
    federation(3, 0.25).run()
    async with federation(4, 0.25).start(paused=True) as run:
        await run.configure(config={"lr": 0.125})
        await run.resume()
        await run.result()
    with watching(tmp_path) as client:
        answer = summary(client)
    expected = {1: 0.5, 2: 0.5, 3: 0.25, 4: 0.125}
    assert line(answer, "lr, as set", "setting") == line(answer, "lr", "train") == expected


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
