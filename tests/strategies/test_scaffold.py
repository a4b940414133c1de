import pytest
import torch
from pytest import approx
from torch import nn

from fedcore import FedcoreError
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


ADAM = descending(lambda parameters: torch.optim.Adam(parameters, 0.05, eps=1))


@pytest.mark.parametrize("train", [sgd(0.1), sgd(0.03, momentum=0.9), decaying, ADAM])
def test_it_reaches_the_optimum_that_fedavg_drifts_from(train):
    bowls, optimum = [Bowl(8, 1, steps=6), Bowl(-1, 4, steps=6)], (8 - 4) / 5
    assert final(Scaffold(), bowls, train, 12) == approx([optimum], abs=0.03)
    assert final(FedAvg(), bowls, train, 12) != approx([optimum], abs=0.1)


def test_a_closures_loss_is_the_one_whose_gradient_is_followed():
    losses = {}

    def train(model, bowl, context):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)

        def closure():
            optimizer.zero_grad()
            (loss := bowl.loss(model)).backward()
            return loss

        losses[context.round, context.client] = [optimizer.step(closure).item() for _ in range(2)]

    assert path(Scaffold(), [Bowl(8), Bowl(-4, 2)], train, 2) == [1, 0.5]
    assert losses[2, 0] == [7**2 / 2, 6**2 / 2 + 5 * (2 - 1)]


def test_a_step_that_overflowed_leaves_no_trace():
    def train(model, bowl, context):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(bowl.loss(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    assert path(Scaffold(), [Bowl(8), Bowl(-4, 2)], train, 2) == [1, 0.5]


def test_a_missing_or_sparse_gradient_counts_as_zeros():
    def weights(sparse, unused, optimizer=torch.optim.SGD):
        def train(model, bowl, context):
            stepper = optimizer(model.parameters(), 0.5)
            stepper.zero_grad()
            row = model(torch.tensor(context.client % 2))
            if context.client < 2 or not unused:
                ((row - bowl.centre).square().sum() * bowl.curvature).backward()
            stepper.step()

        model = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=sparse)
        bowls = [Bowl(8, 0.5), Bowl(-4, 0.5), Bowl(0, 0)]
        return run(Scaffold(), bowls, train, 2, model).weights["weight"].ravel().tolist()

    assert weights(sparse=True, unused=True) == approx(weights(sparse=False, unused=False))
    with pytest.raises(FedcoreError, match="SparseAdam cannot"):
        weights(True, False, torch.optim.SparseAdam)
