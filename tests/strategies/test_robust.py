import numpy as np
import pytest
from pytest import approx

from fedcore.errors import InvalidInput
from fedcore.events import RoundCompleted
from fedcore.strategies import Krum, Median, MultiKrum, TrimmedMean, robust
from tests.strategies.toys import Bowl, final, run, shift


def bowls_at(*centres):
    return [Bowl(centre) for centre in centres]


@pytest.mark.parametrize(
    ("strategy", "centres", "expected"),
    [
        (Median(), [[1, 9], [2, 0], [50, 4]], [2, 4]),
        (Median(), [1, 2, 4, 100], [3]),
        (Median(), [7], [7]),
        (TrimmedMean(0.2), [-90, 1, 2, 6, 70], [3]),
        (TrimmedMean(0.3), [-9, -8, 1, 2, 6, 70, 80], [3]),
        (TrimmedMean(), [1, 3], [2]),
        # Sums of the two smallest squared distances: 10, 5, 13, 25 and far more.
        (Krum(1), [0, 1, 3, 6, 50], [1]),
        (MultiKrum(1, keep=2), [0, 1, 3, 6, 50], [0.5]),
        (MultiKrum(1), [0, 1, 3, 6, 50], [2.5]),
        # Two that collude are each other's nearest, so one neighbour would not do.
        (Krum(2), [40, 40, 0, 1, 3], [1]),
    ],
)
def test_cases_by_hand(strategy, centres, expected):
    weights = run(strategy, bowls_at(*centres)).weights
    assert weights["w"].tolist() == weights["seen"].tolist() == expected


@pytest.mark.parametrize("kind", [Median, TrimmedMean, Krum, MultiKrum])
@pytest.mark.parametrize("sound", [(1, 2), (1, 2, 3)])
def test_defaults_withstand_one_of_a_few_clients_that_claims_all_the_examples(kind, sound):
    assert 1 <= final(kind(), [Bowl(-1e100, examples=10**6), *bowls_at(*sound)])[0] <= 3


def test_blocks_of_coordinates_give_the_whole_answer(monkeypatch):
    monkeypatch.setattr(robust, "_BLOCK", 50)
    points = np.random.default_rng(0).normal(size=(10, 23))
    bowls = bowls_at(*points.tolist())
    assert final(Median(), bowls) == approx(np.median(points, axis=0))
    assert final(TrimmedMean(), bowls) == approx(np.sort(points, axis=0)[2:8].mean(0))
    scores = [sum(sorted(((points - point) ** 2).sum(1))[1 : 10 - 3 - 2 + 1]) for point in points]
    assert final(Krum(), bowls) == approx(points[np.argmin(scores)])
    assert final(MultiKrum(), bowls) == approx(points[np.argsort(scores)[:7]].mean(0))


def test_krum_refuses_a_federation_without_a_sound_majority():
    with pytest.raises(InvalidInput, match="at least 5 clients"):
        run(Krum(2), bowls_at(1, 2, 3, 4))


def test_krum_keeps_the_model_in_a_round_that_lost_too_many():
    def train(model, bowl, context):
        assert (context.round, context.client) != (1, 0)
        shift(model, bowl, context)

    result = run(Krum(), bowls_at(1, 2, 9), train, 2)
    first, second = result.store.events(RoundCompleted)
    assert "Krum needs 3 updates" in first.skipped
    assert (second.skipped, result.weights["w"].item()) == (None, 1)
