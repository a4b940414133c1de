import math

import pytest
from pytest import approx

from fedcore.errors import InvalidInput
from fedcore.events import UpdateAccepted
from fedcore.samplers import Poisson
from fedcore.strategies import FedAvg, FedBuff, Synchronous
from tests.strategies.toys import Bowl, final, path, run, sgd, shift

SPEEDS = {0: 1, 1: 1 / 2, 2: 1 / 5}


def times(result):
    return list(result.store.series("simulated_time", "train").values())


def arrivals(result):
    return [(event.round, event.client) for event in result.store.events(UpdateAccepted)]


def test_a_timeline_by_hand():
    starts = {}

    def train(model, bowl, context):
        starts[context.round, context.client] = model.w.item()
        shift(model, bowl, context)

    # Clients 0 and 1 fill the buffer at times 2 and 4. Client 0 is back at 5, and so is client 2,
    # two rounds stale. Client 1 then ends, at 6, a turn that it began one round before.
    result = run(FedBuff(buffer=2, speeds=SPEEDS), [Bowl(2), Bowl(4), Bowl(30)], train, 4)
    third = 6 + (2 + 30 / math.sqrt(3)) / 2
    assert times(result) == [2, 4, 5, 6]
    assert starts == approx(
        {(1, 0): 0, (1, 1): 0, (2, 0): 3, (2, 1): 3, (3, 0): 6, (3, 2): 0, (4, 0): third, (4, 1): 6}
    )
    assert result.weights["w"].item() == approx(third + (2 + 4 / math.sqrt(2)) / 2)
    assert list(result.store.series("staleness", "train").values()) == [0, 0, 1, 0.5]


def test_a_synchronous_round_waits_for_its_slowest_client():
    bowls = [Bowl(2), Bowl(4), Bowl(30)]
    result = run(Synchronous(speeds=SPEEDS), bowls, sgd(), 6, cohort=2)
    slowest = [max(1 / SPEEDS[c] for r, c in arrivals(result) if r == n) for n in range(1, 7)]
    assert times(result) == [sum(slowest[:n]) for n in range(1, 7)]
    assert result.weights["w"].tolist() == final(FedAvg(), bowls, sgd(), 6, cohort=2)


def test_a_buffer_of_everyone_is_synchronous_on_the_same_drawn_clock():
    bowls = [Bowl(2), Bowl(4, 0.5), Bowl(30, examples=2)]
    buffered, synchronous = (run(s, bowls, sgd(), 3) for s in (FedBuff(buffer=3), Synchronous()))
    assert times(buffered) == approx(times(synchronous))
    assert buffered.weights["w"].item() == approx(synchronous.weights["w"].item())
    assert times(run(Synchronous(), bowls, sgd(), 3, seed=1)) != times(synchronous)


def test_cohort_clients_are_always_at_work():
    result = run(FedBuff(buffer=2, spread=0), [Bowl(1)] * 9, rounds=12, cohort=6)
    assert times(result) == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]
    assert len(set(arrivals(result))) == 24


def test_a_turn_that_grows_too_stale_is_called_off():
    def clients(limit):
        strategy = FedBuff(buffer=2, speeds=SPEEDS, max_staleness=limit)
        return {client for _, client in arrivals(run(strategy, [Bowl(1)] * 3, rounds=5))}

    assert (clients(1), clients(2)) == ({0, 1}, {0, 1, 2})


def test_a_stale_variance_does_not_fall_below_zero():
    def train(model, bowl, context):
        model.seen.fill_(-0.99)  # As a variance falls from 1 to 0.01.

    for rounds in (3, 4):
        result = run(FedBuff(buffer=2, speeds=SPEEDS), [Bowl(0)] * 3, train, rounds)
        assert result.weights["seen"].item() == approx(-0.99)


def test_it_goes_on_when_the_sampler_draws_too_few():
    found = path(FedBuff(), [Bowl(1)] * 6, rounds=15, cohort=1, sampler=Poisson())
    assert 5 <= found[-1] <= 15


def test_settings_that_do_not_fit_the_clients_are_refused():
    with pytest.raises(InvalidInput, match="only 3 clients"):
        run(FedBuff(buffer=4), [Bowl(1)] * 3)
    with pytest.raises(InvalidInput, match="lacks the client 3"):
        run(FedBuff(speeds=SPEEDS), [Bowl(1)] * 4)
