import numpy as np
import pytest

from fedcore.errors import InvalidInput, RoundAborted
from fedcore.ports.plan import Plan
from fedcore.privacy import SecureAggregation
from fedcore.privacy.secure.sizing import abort_chance
from fedcore.strategies import FedAvg
from tests.privacy.secure.test_protocol import UPDATE, Round


def aborts(stays, neighbours, threshold):
    """For each row of who stays, in the circle's order: whether a survivor's group is too small."""
    reach = neighbours // 2
    groups = sum(np.roll(stays, step, -1).astype(np.int8) for step in range(-reach, reach + 1))
    return (groups < threshold).any(-1)


def simulated(cohort, neighbours, threshold, dropout, rounds=2000):
    stays = np.random.default_rng(0).random((rounds, cohort)) > dropout
    return aborts(stays, neighbours, threshold).mean()


def masking(cohort, **settings):
    plan = Plan(rounds=1, population=cohort, cohort=None, strategy=FedAvg())
    return SecureAggregation(**settings).adapt(plan).masking[0]


def test_the_protocol_aborts_where_a_group_is_too_small():
    outcomes = set()
    for stays in np.random.default_rng(0).random((12, 12)) > 0.25:
        this = Round(12, threshold=4, neighbours=6)
        this.leaves = {p: UPDATE for p, s in zip(this.server.circle, stays, strict=True) if not s}
        try:
            aborted = not this.upload().finish()
        except RoundAborted:
            aborted = True
        assert aborted == aborts(stays, 6, 4)
        outcomes.add(aborted)
    assert outcomes == {True, False}


@pytest.mark.parametrize("case", [(1000, 8, 5, 0.1), (200, 16, 9, 0.2), (9, 8, 5, 0.3)])
def test_the_bound_is_close_above_what_happens(case):
    assert 0.9 * simulated(*case) < abort_chance(*case) < 1.6 * simulated(*case)


def test_dropout_takes_enough_neighbours_and_not_many_more():
    stage = masking(1000, dropout=0.1)
    assert simulated(1000, stage.neighbours, stage.threshold(1000), 0.1) <= 0.001
    assert simulated(1000, stage.neighbours - 6, stage.threshold(1000) - 3, 0.1) > 0.001
    assert masking(1000, dropout=0.1, neighbours=40).neighbours == 40


@pytest.mark.parametrize(
    ("cohort", "settings", "fix"),
    [(1000, {"neighbours": 8}, "Leave out neighbours"), (4, {}, "Lower threshold")],
)
def test_settings_that_cannot_bear_the_dropouts_are_refused(cohort, settings, fix):
    with pytest.raises(InvalidInput, match=fix):
        masking(cohort, dropout=0.1, **settings)
