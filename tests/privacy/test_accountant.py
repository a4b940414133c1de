import math

import pytest
from opacus.accountants import PRVAccountant

from fedcore.privacy.accountant import epsilon_of, multiplier_for

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")

GRID = [
    (multiplier, rate, releases, delta)
    for multiplier in (0.7, 1.1, 3.0)
    for rate, releases, delta in (
        (1.0, 1, 1e-5),
        (1.0, 20, 1e-6),
        (0.5, 5, 1e-8),
        (0.1, 100, 1e-6),
        (0.01, 1025, 1e-5),  # Where paying ahead overstates the most.
    )
] + [(60.0, 0.1, 70_000, 1e-5)]


@pytest.mark.parametrize(("multiplier", "rate", "releases", "delta"), GRID)
def test_epsilon_agrees_with_opacus(multiplier, rate, releases, delta):
    ours = epsilon_of(multiplier, rate, releases, delta)
    other = PRVAccountant()
    other.history = [(multiplier, rate, releases)]
    # Opacus adds its error bound to its estimate.
    error = 0.01 * ours
    theirs = other.get_epsilon(delta, eps_error=error) - error
    assert theirs * 0.998 <= ours <= theirs * 1.02


@pytest.mark.parametrize("releases", [10**12, 2**61])
def test_more_releases_than_can_be_composed_are_accounted_as_unsampled(releases):
    found = multiplier_for(4, 0.3, releases, 1e-5)
    assert found == pytest.approx(multiplier_for(4, 1, 1, 1e-5) * releases**0.5, rel=2e-3)


@pytest.mark.parametrize(("epsilon", "rate", "releases"), [(2, 0.1, 30), (8, 1, 5), (0.1, 0.5, 3)])
def test_calibration_uses_the_budget_and_no_more(epsilon, rate, releases):
    multiplier = multiplier_for(epsilon, rate, releases, 1e-6)
    assert 0.99 * epsilon < epsilon_of(multiplier, rate, releases, 1e-6) <= epsilon
    assert epsilon_of(multiplier, rate, releases + 1, 1e-6) > epsilon


def test_epsilon_falls_with_noise_over_the_whole_range():
    spent = [epsilon_of(z, 0.1, 10, 1e-6) for z in (0, 1e-5, 0.09, 0.11, 0.5, 10, 1e4, 1e12)]
    assert spent == sorted(set(spent), reverse=True)
    assert (spent[0], spent[-1]) == (math.inf, 0)
