import math
import subprocess
import sys
import threading

import numpy as np
import pytest

from fedcore import errors, events, open_run
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.schedules import Plateau
from fedcore.stopping import EarlyStopping, TargetMetric, TimeBudget
from fedcore.stores import disk
from fedcore.subscribers import Subscription
from tests import small


def test_queries_survive_gaps_ties_and_nan():
    store = small.scripted([math.nan, 2, None, 1, 1, 2]).run().store
    assert (store.find_round("loss"), store.find_round("loss", "highest")) == (4, 2)
    assert math.isnan(store.find_metric("loss", 1))
    assert (store.find_metric("loss", 3), store.find_metric("loss", 4)) == (None, 1)
    assert list(store.series("loss")) == [1, 2, 4, 5, 6]
    assert store.find_round("'; DROP TABLE events; --", "lowest") is None
    with pytest.raises(errors.InvalidInput, match='direction="highest"'):
        store.find_round("accuracy")


def test_a_round_may_be_a_numpy_number():
    result, two = small.scripted([3, 1, 2], checkpointing=KeepLastN(2)).run(), np.int64(2)
    store = result.store
    assert (store.find_metric("loss", two), store.series("loss", after=two)) == (1, {3: 2})
    assert store.events(round=two) == store.events(round=2) != []
    assert small.same(store.load(two), store.load(2))
    assert small.same(result.model_at(two).state_dict(), store.load(2))


def test_the_last_event_may_be_of_a_subclass():
    store = small.federation(rounds=1).run().store
    assert store.last(events.Event) == store.events()[-1]
    with pytest.raises(errors.InvalidInput, match="no kind of event"):
        store.last("RoundCompleted")


def test_the_latest_weights_are_found_though_the_run_moves_on(tmp_path, monkeypatch):
    small.federation(rounds=1, run_dir=tmp_path).run()
    check = disk.problem_with

    def overtaken(*arguments):
        monkeypatch.undo()
        small.federation(rounds=3, run_dir=tmp_path).run()
        return check(*arguments)

    monkeypatch.setattr(disk, "problem_with", overtaken)
    with open_run(tmp_path) as store:
        assert store.latest()[0] == 3


def test_burns_lowest_round():
    assert small.scripted([[500, 1000], [200, 1000], [10000]]).run().store.find_round("loss") == 2


def test_testing_every_other_round_leaves_gaps():
    assert list(small.federation(rounds=5, test_every=2).run().store.series("loss")) == [2, 4, 5]


def test_another_process_reads_a_run_that_is_under_way(tmp_path):
    folder, read, seen = tmp_path / "a ?#%20 folder", threading.Event(), []
    code = (
        "import sys, fedcore; store = fedcore.open_run(sys.argv[1]);"
        "print(list(store.series('loss')), store.has_writer(), store.latest()[0])"
    )

    def look(event):
        if event.round == 1:
            seen.append(subprocess.run([sys.executable, "-c", code, folder], capture_output=True))
            read.set()

    def config(round):
        assert round == 1 or read.wait(120)
        return {}

    subscribers = [Subscription(look, [events.RoundCompleted])]
    small.federation(run_dir=folder, config=config, subscribers=subscribers).run()
    assert seen[0].stdout == b"[1] True 1\n", seen[0].stderr
    assert not open_run(folder).has_writer()


def test_an_event_of_a_class_that_is_gone_is_still_readable():
    store = small.federation(rounds=1).run().store
    body = b"\x84\xa3seq\xcc\xff\xa4time\x00\xa5round\x01\xa1x\x02"
    store._database.rows("INSERT INTO events VALUES (255, 1, 'Gone', ?)", body)
    expected = {"kind": "Gone", "seq": 255, "time": 0, "round": 1, "x": 2}
    assert events.as_dict(store.events()[-1]) == expected


def test_the_work_of_policies_does_not_grow_with_the_log():
    """Counted in SQLite's own instructions, which a busy machine does not change."""
    steps = {}

    class Counting:
        def stopping(self, round, store):
            def count():
                steps[round] = steps.get(round, 0) + 1

            store._database._connection.set_progress_handler(count, 1)

    small.scripted(
        [1 / round for round in range(1, 121)],
        checkpointing=KeepLastN(2) | KeepBest("loss"),
        stopping=[Counting(), EarlyStopping(), TargetMetric("loss", 0), TimeBudget(1e9)],
        schedules=Plateau("server_lr"),
    ).run()
    assert min(steps[r] for r in range(110, 118)) <= 1.02 * max(steps[r] for r in range(5, 13))


def test_what_is_not_a_run_is_named(tmp_path):
    with pytest.raises(errors.InvalidInput, match="it does not exist"):
        open_run(tmp_path / "nothing")
    with pytest.raises(errors.InvalidInput, match="not a run folder"):
        open_run(tmp_path)
