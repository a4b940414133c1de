"""The first four vectors are burn's."""

import math

import pytest

from fedcore import events
from fedcore.stopping import EarlyStopping, TargetMetric, TimeBudget
from tests import small


@pytest.mark.parametrize(
    ("rule", "losses", "last"),
    [
        (EarlyStopping(patience=1), [[0.5, 0.3], [0.4, 0.3], [0.3, 0.3], [0.2, 0.3]], None),
        (EarlyStopping(patience=2), [[1, 0.5], [0.5, 0.3], [1, 3], [1, 2]], 4),
        (EarlyStopping(patience=2), [[0.5, 0.3]] * 3, 3),
        (EarlyStopping(patience=2, warmup=3), [[1, 0.5]] * 4, 4),
        (EarlyStopping(patience=2, min_delta=0.1), [1, 0.95, 0.92], 3),
        (EarlyStopping(patience=2), [1, None, 2, None, None, math.nan], 6),
        (EarlyStopping("loss", "highest", patience=1), [1, 2, 2], 3),
        (TargetMetric("loss", 0.5), [1, None, math.nan, 0.5], 4),
        (TargetMetric("loss", 2, "highest"), [1, 3], 2),
        (TimeBudget(1e-9), [1], 1),
        (TimeBudget(1e9), [1, 1], None),
    ],
)
def test_the_round_that_a_rule_stops_after(rule, losses, last):
    result = small.scripted([*losses, 0], stopping=rule).run()
    assert result.rounds == (last or len(losses) + 1)
    assert (result.reason == "completed") == (last is None)
    assert result.store.last(events.RunFinished).reason == result.reason


def test_patience_survives_a_restart(tmp_path):
    settings = {"stopping": EarlyStopping(patience=3), "run_dir": tmp_path}
    losses = [1, 2, 2, 2, 0, 0]
    assert small.scripted(losses, rounds=3, **settings).run().reason == "completed"
    assert small.scripted(losses, **settings).run().rounds == 4
    assert small.scripted(losses, **settings).run().rounds == 4
