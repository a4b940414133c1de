import pytest
import torch
from pytest import approx

from fedcore.events import UpdateAccepted
from fedcore.strategies import FedAvg, Scaffold
from tests.strategies.toys import Bowl, descending, final, path, run, sgd


def test_two_rounds_by_hand():
    # Round 1 is FedAvg's: y = 6 and -4, so x = 1, c_i = -6 and 4, and c = -1.
    # Round 2 adds c - c_i = 5 and -5 to the gradients: 1, 2, 2.5 and 1, -1.5, -1.5.
    assert path(Scaffold(), [Bowl(8), Bowl(-4, 2)], sgd(), 2) == [1, 0.5]


def test_a_sampled_cohort_follows_the_papers_algorithm():
    bowls = [Bowl(8, 1, 3), Bowl(-4, 2, 2), Bowl(1, 0.5, 5), Bowl(3, 1.5, 4), Bowl(-7, 0.2, 1)]
    store = run(Scaffold(server_lr=0.9), bowls, sgd(0.1), 8, cohort=2).store
    x, c, controls = 0.0, 0.0, [0.0] * 5
    for round, found in store.series("w").items():
        moves, changes = [], []
        for i in (event.client for event in store.events(UpdateAccepted, round=round)):
            bowl, y = bowls[i], x
            for _ in range(bowl.steps):
                y -= 0.1 * (bowl.curvature * (y - bowl.centre.item()) - controls[i] + c)
            moves.append(y - x)
            changes.append((x - y) / (bowl.steps * 0.1) - c)
            controls[i] += changes[-1]
        x, c = x + 0.9 * sum(moves) / 2, c + 2 / 5 * sum(changes) / 2
        assert found == approx(x)
    assert round == 8


def decaying(model, bowl, context):
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for _ in range(bowl.steps):
        optimizer.zero_grad()
        bowl.loss(model).backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("train", [sgd(0.1), sgd(0.03, momentum=0.9), decaying])
def test_it_reaches_the_optimum_that_fedavg_drifts_from(train):
    bowls, optimum = [Bowl(8, 1, steps=6), Bowl(-1, 4, steps=6)], (8 - 4) / 5
    assert final(Scaffold(), bowls, train, 25) == approx([optimum], abs=0.01)
    assert final(FedAvg(), bowls, train, 10)[0] > optimum + 0.3


def test_it_stays_stable_under_adam():
    adam = descending(lambda parameters: torch.optim.Adam(parameters, 0.05))
    bowls = [Bowl(centre, steps=4) for centre in (1.5, 2, 2.5)]
    assert final(Scaffold(), bowls, adam, 25) == approx([2], abs=0.25)
