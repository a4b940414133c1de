import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fedcore import events
from tests import small
from tests.adapters.trackers.kinds import FILES, KINDS, mlflow_runs


def run(place, *trackers, **settings):
    store = small.federation(run_dir=place / "run", subscribers=trackers, **settings).run().store
    assert store.events(events.SubscriberFailed, after=store.last(events.RunStarted).seq) == []
    return store


def assert_agrees(curves, store, rounds):
    for split, name in (("test", "loss"), ("test", "accuracy"), ("train", "visits")):
        steps, values = zip(*curves[f"{split}/{name}"], strict=True)
        assert steps == tuple(range(1, rounds + 1))
        assert values == pytest.approx(list(store.series(name, split).values()), rel=1e-6)
    assert curves["run/accepted"] == [(n, 4 * n) for n in range(1, rounds + 1)]
    sent = sum(update.bytes for update in store.events(events.UpdateAccepted))
    assert curves["run/uploaded_bytes"][-1] == (rounds, sent)
    elapsed = [done.elapsed for done in store.events(events.RoundCompleted)]
    assert [value for _, value in curves["run/elapsed"]] == pytest.approx(elapsed, rel=1e-6)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Killed with its trackers behind, resumed to its end, and then given more rounds."""
    place = tmp_path_factory.mktemp("resumed")
    command = [sys.executable, "-m", "tests.adapters.trackers.killed", str(place)]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -signal.SIGKILL
    assert [round for round, _ in KINDS["csv"][1](place)["test/loss"]] == [1, 2]
    for rounds in (6, 8):
        store = run(place, *(make(place) for make, _ in KINDS.values()), rounds=rounds)
    assert store.last(events.AttemptAbandoned).round == 4
    yield place, store
    sys.modules["wandb"].teardown()


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_run_goes_on_without_doubled_points_or_holes(resumed, kind):
    place, store = resumed
    assert_agrees(KINDS[kind][1](place), store, 8)


def test_mlflow_has_the_settings_and_the_end(resumed):
    _, (found,) = mlflow_runs(resumed[0])
    assert (found.info.status, found.data.params["seed"]) == ("FINISHED", "0")
    assert found.data.tags["fedcore.rounds"] == "8"


def test_the_hosts_own_runs_are_left_alone(resumed):
    assert (sys.modules["wandb"].run, sys.modules["mlflow"].active_run()) == (None, None)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_cut_anywhere_is_made_whole(resumed, tmp_path, kind):
    make, _ = KINDS[kind]
    logged = resumed[1].events()
    (original,) = resumed[0].glob(FILES[kind])
    whole, file = original.read_bytes(), tmp_path / original.relative_to(resumed[0])
    file.parent.mkdir(parents=True, exist_ok=True)
    for length in (1, 30, *range(0, len(whole), 397), len(whole) - 1, len(whole)):
        file.write_bytes(whole[:length])
        list(map(make(tmp_path), logged))
        assert [each.read_bytes() for each in file.parent.iterdir()] == [whole]


@pytest.mark.parametrize("kind", FILES)
def test_a_round_that_recovery_goes_back_on_is_replaced(tmp_path, kind):
    make, read = KINDS[kind]
    run(tmp_path, tracker := make(tmp_path), rounds=3)
    (newest,) = (tmp_path / "run").glob("state/round-000003-*[0-9].fct")
    newest.write_bytes(b"damaged")
    store = run(tmp_path, tracker, rounds=4)
    assert store.last(events.AttemptAbandoned).round == 2
    assert_agrees(read(tmp_path), store, 4)


def test_mlflow_is_sent_only_the_rest_of_a_batch_that_was_cut(tmp_path, monkeypatch):
    make, read = KINDS["mlflow"]
    tracker = make(tmp_path)
    send = tracker._client.log_batch

    def cut(run_id, metrics=(), **rest):
        if metrics and metrics[0].step == 2:
            send(run_id, metrics[:3], **rest)
            raise ConnectionError
        send(run_id, metrics, **rest)

    monkeypatch.setattr(tracker._client, "log_batch", cut)
    assert small.federation(run_dir=tmp_path / "run", subscribers=[tracker]).run().rounds == 3
    assert len(read(tmp_path)["run/elapsed"]) == 1
    store = run(tmp_path, make(tmp_path))
    assert_agrees(read(tmp_path), store, 3)


def test_another_run_loses_nothing_and_is_not_taken_for_the_same(tmp_path):
    makers = [KINDS[kind][0] for kind in ("csv", "tensorboard", "mlflow")]
    run(tmp_path / "first", *(make(tmp_path) for make in makers))
    first = (tmp_path / "m.csv").read_bytes()
    store = run(tmp_path / "second", *(make(tmp_path) for make in makers), rounds=2)
    assert_agrees(KINDS["csv"][1](tmp_path), store, 2)
    assert (tmp_path / "m.1.csv").read_bytes() == first
    assert len(list((tmp_path / "tb").iterdir())) == len(mlflow_runs(tmp_path)[1]) == 2
