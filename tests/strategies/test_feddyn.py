import pytest
import torch
from pytest import approx

from fedcore.errors import UnsoundMix
from fedcore.events import UpdateAccepted
from fedcore.strategies import FedAvg, FedDyn, Median
from tests import small
from tests.strategies.toys import Bowl, final, run, sgd

BOWLS = [Bowl(8, 1, 3, examples=9), Bowl(-4, 2, 2), Bowl(1, 0.5, 5), Bowl(3, 1.5, 4, examples=3)]


def papers_path(store, alpha, solve):
    """Algorithm 1, in the paper's own terms."""
    theta, h, gradients = 0.0, 0.0, [0.0] * len(BOWLS)
    for round in store.series("w"):
        ends = []
        for k in (event.client for event in store.events(UpdateAccepted, round=round)):
            ends.append(solve(BOWLS[k], theta, gradients[k]))
            gradients[k] -= alpha * (ends[-1] - theta)
        h -= alpha / len(BOWLS) * sum(end - theta for end in ends)
        theta = sum(ends) / len(ends) - h / alpha
        yield theta


def test_a_sampled_cohort_follows_the_papers_algorithm():
    def descend(bowl, theta, gradient):
        y = theta
        for _ in range(bowl.steps):
            y -= 0.1 * (bowl.curvature * (y - bowl.centre.item()) - gradient + 0.3 * (y - theta))
        return y

    store = run(FedDyn(0.3), BOWLS, sgd(0.1), 8, cohort=2).store
    assert list(store.series("w").values()) == approx(list(papers_path(store, 0.3, descend)))


def test_a_line_search_finds_the_papers_exact_minimum():
    def train(model, bowl, context):
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := bowl.loss(model)).backward()
            return loss

        optimizer.step(closure)

    def minimum(bowl, theta, gradient):
        return (bowl.curvature * bowl.centre.item() + gradient + 2 * theta) / (bowl.curvature + 2)

    store = run(FedDyn(2), BOWLS, train, 4).store
    assert list(store.series("w").values()) == approx(list(papers_path(store, 2, minimum)))


def test_it_reaches_the_optimum_that_fedavg_drifts_from():
    bowls, optimum = [Bowl(8, 1, steps=12), Bowl(-1, 4, steps=12)], (8 - 4) / 5
    assert final(FedDyn(2), bowls, sgd(0.15), 15) == approx([optimum], abs=0.01)
    assert final(FedAvg(), bowls, sgd(0.15), 15) != approx([optimum], abs=1)


def test_the_sums_begin_anew_when_the_clients_change(tmp_path):
    first = run(FedDyn(0.3), BOWLS, sgd(0.1), 2, run_dir=tmp_path)
    second = run(FedDyn(0.3), BOWLS[:2], sgd(0.1), 3, run_dir=tmp_path)
    afresh = run(FedDyn(0.3), BOWLS[:2], sgd(0.1), 1, model=first.model)
    assert second.weights["w"].item() == approx(afresh.weights["w"].item())


def test_a_robust_rule_is_refused():
    with pytest.raises(UnsoundMix, match="plain mean"):
        small.federation(strategy=FedDyn() | Median())
