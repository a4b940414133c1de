import pytest
import torch
from pytest import approx

from fedcore.strategies import FedAvg, FedNova
from tests.strategies.toys import Bowl, final, run, sgd


def test_one_round_by_hand():
    # Deltas of 4 in one step and -7 in three. The mean steps are (3 * 1 + 3) / 4 = 1.5.
    bowls = [Bowl(8, steps=1, examples=3), Bowl(-8, steps=3)]
    assert final(FedNova(), bowls, sgd()) == approx([1.5 * (3 * 4 - 7 / 3) / 4])


def test_momentum_follows_the_papers_formula():
    bowls, rho = [Bowl(8, steps=2), Bowl(-3, steps=7)], 0.9
    train = sgd(0.05, momentum=rho)
    deltas = [final(FedAvg(), [bowl], train)[0] for bowl in bowls]
    a = [(tau - rho * (1 - rho**tau) / (1 - rho)) / (1 - rho) for tau in (2, 7)]
    expected = sum(a) / 2 * (deltas[0] / a[0] + deltas[1] / a[1]) / 2
    assert final(FedNova(), bowls, train) == approx([expected])


@pytest.mark.parametrize(
    "settings", [{}, {"momentum": 0.8, "nesterov": True}, {"momentum": 0.8, "dampening": 0.3}]
)
def test_opposite_slopes_cancel_however_many_steps_are_taken(settings):
    def train(model, bowl, context):
        for lr in (0.1, 0.03):  # A new optimizer starts without momentum.
            optimizer = torch.optim.SGD(model.parameters(), lr, **settings)
            for _ in range(bowl.steps):
                model.w.grad = bowl.centre.clone()
                optimizer.step()

    bowls = [Bowl(1, steps=2), Bowl(-1, steps=9)]
    assert final(FedNova(), bowls, train) == approx([0], abs=1e-12)
    assert final(FedAvg(), bowls, train)[0] > 0.3


def test_buffers_keep_their_plain_mean():
    def train(model, bowl, context):
        sgd()(model, bowl, context)
        model.seen += bowl.centre

    assert run(FedNova(), [Bowl(8, steps=1), Bowl(2, steps=5)], train).weights["seen"].item() == 5
