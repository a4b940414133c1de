import threading

import pytest
import torch
from torch.optim import optimizer as optimizers

from fedcore import FedcoreError
from fedcore.strategies import FedNova, FedProx, Scaffold
from tests.strategies.toys import Bowl, Point, descending, final, run, sgd, shift

HOOKED = [FedProx(0.5), Scaffold(), FedNova()]
BOWLS = [Bowl(8, steps=3), Bowl(-2, 0.5)]


@pytest.mark.parametrize("strategy", HOOKED)
def test_a_trainer_without_an_optimizer_is_refused(strategy):
    with pytest.raises(FedcoreError, match=f"{type(strategy).__name__} .* never called step"):
        run(strategy, BOWLS, shift, 3)
    assert not optimizers._global_optimizer_pre_hooks
    assert not optimizers._global_optimizer_post_hooks


@pytest.mark.parametrize("strategy", HOOKED)
def test_other_models_are_left_alone(strategy):
    others = []

    def train(model, bowl, context):
        sgd()(other := Point(), Bowl(8), context)
        others.append(other.w.item())
        sgd()(model, bowl, context)

    assert final(strategy, BOWLS, train, 2) == final(strategy, BOWLS, sgd(), 2)
    assert others == [6] * 4


def test_other_threads_are_left_alone():
    def train(model, bowl, context):
        sgd(0.0)(model, bowl, context)
        thread = threading.Thread(target=sgd(), args=(model, bowl, context))
        thread.start()
        thread.join()

    assert final(FedProx(0.5), [Bowl(8)], train) == [6]


@pytest.mark.parametrize("strategy", HOOKED)
def test_a_step_inside_a_step_counts_once(strategy):
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    expected = final(strategy, BOWLS, sgd(), 3)  # This also gives SGD.step hooks of its own.
    assert final(strategy, BOWLS, descending(lambda p: Derived(p, 0.5)), 3) == expected


def test_an_error_swallowed_inside_a_step_is_not_passed_over():
    def train(model, bowl, context):
        with pytest.raises(ZeroDivisionError):
            torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
        sgd()(model, bowl, context)

    with pytest.raises(FedcoreError, match="lost count"):
        run(FedNova(), BOWLS, train, 3)


@pytest.mark.parametrize("strategy", HOOKED)
def test_a_client_without_examples_needs_no_step(strategy):
    result = run(strategy, [*BOWLS, Bowl(99, steps=0, examples=0)], sgd())
    assert result.weights["w"].tolist() == final(strategy, BOWLS, sgd())
