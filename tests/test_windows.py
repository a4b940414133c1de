"""The first two vectors are those of DI-engine's autolog."""

import math

import pytest

from fedcore import events
from fedcore.windows import MetricWindow, Window
from tests import small


class Clock:
    now = 0

    def __call__(self):
        return self.now


def test_the_newest_expired_sample_is_kept_and_clamped():
    window = Window(5, clock := Clock())
    window.set(233)
    clock.now = 1
    for value in (2, 3, 5, 7):
        window.set(value)
    clock.now = 6
    assert window.history() == [(1, 233), (1, 2), (1, 3), (1, 5), (1, 7), (6, 7)]
    clock.now = 7
    assert window.history() == [(2, 7), (7, 7)]


def test_means_are_weighted_by_time():
    window, means = Window(5, clock := Clock()), []
    assert math.isnan(window.mean())
    for clock.now in range(10):
        window.set(clock.now)
        clock.now += 1
        means.append(window.mean())
    assert means == pytest.approx([0, 0.2, 0.6, 1.2, 2, 3, 4, 5, 6, 7])
    assert (window.maximum(), window.rate()) == (9, (6 + 7 + 8 + 9) / 5)


def test_a_window_over_rounds_follows_a_run():
    window = MetricWindow("loss", "test", rounds=3)
    small.scripted([9, 100, 1, 2, 6], subscribers=[window]).run()
    assert (window.mean(), window.rate()) == pytest.approx((3, 3))
    assert (window.minimum(), window.maximum()) == (1, 6)


def test_a_window_over_seconds_takes_its_own_metric_alone():
    window = MetricWindow("tokens", seconds=10, clock=(clock := Clock()))
    for clock.now, name in enumerate(["tokens", "loss", "tokens"]):
        window(events.MetricRecorded(name, 50))
    assert window.rate() == 10
