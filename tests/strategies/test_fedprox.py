import pytest
import torch
from pytest import approx
from torch import nn

from fedcore.strategies import FedAvg, FedProx
from tests.strategies.toys import Bowl, descending, final, path, run, sgd


def test_each_step_is_pulled_towards_the_rounds_global_weights():
    # Round 1: 0, 4, then 4 - 0.5 * (-4 + 0.5 * 4) = 5. Round 2 goes the same 5/8 of the way.
    assert path(FedProx(0.5), [Bowl(8)], sgd(), 2) == [5, 5 + 3 * 5 / 8]
    assert path(FedProx(0), [Bowl(8)], sgd(), 2) == path(FedAvg(), [Bowl(8)], sgd(), 2)


@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.Adam(p, 0.3), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)]
)
def test_it_equals_the_term_written_into_the_loss(make):
    def by_hand(model, bowl, context):
        optimizer, anchor = make(model.parameters()), model.w.detach().clone()
        for _ in range(bowl.steps):
            optimizer.zero_grad()
            (bowl.loss(model) + 0.7 / 2 * (model.w - anchor).square().sum()).backward()
            optimizer.step()

    bowls = [Bowl([3, -1], steps=5), Bowl([-2, 4], 2, steps=7, examples=2)]
    expected = final(FedAvg(), bowls, by_hand, 3)
    assert final(FedProx(0.7), bowls, descending(make), 3) == approx(expected, rel=1e-12)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_line_search_finds_the_proximal_minimum(by_keyword):
    def train(model, bowl, context):
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := bowl.loss(model)).backward()
            return loss

        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        assert optimizer.state[model.w]["prev_loss"] > 23.9  # 6^2 / 2 + 3 * 2^2 / 2

    assert final(FedProx(3), [Bowl(8)], train) == approx([8 / (1 + 3)])


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_does_not_weaken_the_pull(fused):
    def train(model, bowl, context):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(bowl.loss(model)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert final(FedProx(0.5), [Bowl(8)], train) == [5]


def test_sparse_gradients_stay_sparse():
    def train(model, bowl, context):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            optimizer.zero_grad()
            ((model(torch.tensor(0)) - 8).square().sum() / 2).backward()
            optimizer.step()
            assert model.weight.grad.is_sparse

    model = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    assert run(FedProx(0.5), [Bowl(0)], train, model=model).weights["weight"].tolist() == [[5], [0]]
