import tracemalloc
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from fedcore.errors import InvalidInput
from fedcore.events import UpdateAccepted
from fedcore.ports.policy import SampleRequest
from fedcore.samplers import ByLoss, Poisson, Uniform, Weighted
from fedcore.strategies import FedAvg
from tests.strategies.toys import Bowl, run


def cohorts(sampler, clients, size, rounds=2000, seed=0):
    draws = (
        SampleRequest(clients=clients, size=size, round=round, seed=seed, store=None)
        for round in range(1, rounds + 1)
    )
    return [tuple(sampler.sample(draw)) for draw in draws]


def shares(items):
    return {item: count / len(items) for item, count in Counter(items).items()}


def test_uniform_makes_every_cohort_equally_likely():
    expected = dict.fromkeys(map(tuple, ["ab", "ac", "ad", "bc", "bd", "cd"]), 1 / 6)
    assert shares(cohorts(Uniform(), "abcd", 2)) == approx(expected, abs=0.03)


def test_poisson_tosses_a_coin_for_each_client():
    expected = {(): 8, "a": 4, "b": 4, "c": 4, "ab": 2, "ac": 2, "bc": 2, "abc": 1}
    found = shares(cohorts(Poisson(), "abc", 1))
    assert found == approx({tuple(c): n / 27 for c, n in expected.items()}, abs=0.03)


def test_weighted_draws_one_by_one_without_replacement():
    sampler = Weighted({0: 6, "1": 3, 2: 1, 3: 0})
    expected = {
        (0, 1): 0.6 * 3 / 4 + 0.3 * 6 / 7,
        (0, 2): 0.6 * 1 / 4 + 0.1 * 6 / 9,
        (1, 2): 0.3 * 1 / 7 + 0.1 * 3 / 9,
    }
    assert shares(cohorts(sampler, range(4), 2)) == approx(expected, abs=0.03)
    assert cohorts(sampler, range(4), 4, rounds=1) == [(0, 1, 2)]
    with pytest.raises(InvalidInput, match="lacks the client 4"):
        cohorts(sampler, range(5), 2)


@pytest.mark.parametrize("sampler", [Uniform(), Poisson(), Weighted(dict.fromkeys(range(50), 1))])
def test_a_draw_depends_on_the_seed_and_the_round_alone(sampler):
    first = cohorts(sampler, range(50), 10, rounds=5)
    assert len(set(first)) == 5
    assert first == cohorts(sampler, range(50), 10, rounds=5)
    assert first != cohorts(sampler, range(50), 10, rounds=5, seed=1)


@pytest.mark.parametrize("sampler", [Uniform(), Poisson(), ByLoss()])
@pytest.mark.parametrize("population", [10**6, 10**12])
def test_memory_follows_the_cohort(sampler, population):
    np.random.default_rng(0).choice(9, 2, replace=False)  # NumPy imports on first use.
    tracemalloc.start()
    try:
        (cohort,) = cohorts(sampler, range(population), 100, rounds=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 60 < len(set(cohort)) == len(cohort) < 140
    assert peak < 100_000


def test_by_loss_takes_the_unheard_and_then_the_worst():
    def train(model, bowl, context):
        context.log("loss", -bowl.centre)  # Progress is not the round's loss.
        return bowl.centre

    sampler = ByLoss(candidates=3, window=4)
    bowls = [Bowl(loss) for loss in (1, 9, 2, 8, 3, 4)]
    store = run(FedAvg(), bowls, train, 6, cohort=2, sampler=sampler).store
    chosen = [{e.client for e in store.events(UpdateAccepted, round=r)} for r in range(1, 7)]
    assert set.union(*chosen[:3]) == set(range(6))
    assert chosen[3] == chosen[4] == {1, 3}
    assert chosen[5] >= chosen[0] - {1, 3} != set()  # Their losses have left the window.


@pytest.mark.parametrize(
    "make",
    [
        lambda: Weighted({"a": -1}),
        lambda: Weighted({"a": 0}),
        lambda: Weighted([1, 2]),
        lambda: ByLoss(candidates=0.5),
        lambda: ByLoss(window=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(InvalidInput):
        make()
