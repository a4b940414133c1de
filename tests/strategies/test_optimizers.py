import math

import pytest
import torch
from pytest import approx
from torch import nn

from fedcore.strategies import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi
from tests.strategies.toys import Bowl, final, path, run


def moving_by(*deltas):
    def train(model, bowl, context):
        model.w.data += deltas[context.round - 1]

    return train


def test_fedavg_weighs_clients_by_their_examples():
    assert final(FedAvg(), [Bowl(1, examples=3), Bowl(5)]) == [2]
    assert final(FedAvg(server_lr=0.5), [Bowl(1, examples=3), Bowl(5)]) == [1]


def test_fedavgm_follows_its_velocity():
    # v = 4, then 0.5 * 4 + 2 = 4, then 0.5 * 4 - 8 = -6.
    strategy = FedAvgM(momentum=0.5, server_lr=0.25)
    assert path(strategy, [Bowl(0)], moving_by(4, 2, -8), 3) == [1, 2, 0.5]


@pytest.mark.parametrize(
    ("strategy", "v"),
    [
        # From v = tau^2 = 4, with squared deltas of 16 and then 1.
        (FedAdam(server_lr=3, beta1=0.5, beta2=0.75, tau=2), (3 + 4, 5.25 + 0.25)),
        (FedYogi(server_lr=3, beta1=0.5, beta2=0.75, tau=2), (4 + 4, 8 - 0.25)),
        (FedAdagrad(server_lr=3, beta1=0.5, tau=2), (4 + 16, 20 + 1)),
    ],
)
def test_adaptive_rules_follow_the_paper(strategy, v):
    first, second = 3 * 2 / (math.sqrt(v[0]) + 2), 3 * 0.5 / (math.sqrt(v[1]) + 2)  # m = 2, 0.5
    assert path(strategy, [Bowl(0)], moving_by(4, -1), 2) == approx([first, first + second])


@pytest.mark.parametrize("kind", [FedAvgM, FedAdam, FedYogi, FedAdagrad])
def test_a_batchnorm_variance_keeps_its_plain_mean(kind):
    def train(model, bowl, context):
        model.running_var.fill_(bowl.centre.item())
        model.weight.data -= 0.1

    weights = run(kind(server_lr=3), [Bowl(0.01), Bowl(0.03)], train, 4, nn.BatchNorm1d(1)).weights
    assert weights["running_var"].item() == approx(0.02, abs=1e-6)
    assert weights["weight"].item() < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_adam_takes_narrow_and_complex_parameters(dtype):
    def train(model, bowl, context):
        model.weight.data += 4

    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    strategy = FedAdam(server_lr=1, beta1=0, beta2=0, tau=4)
    weight = run(strategy, [Bowl(0)], train, model=model).weights["weight"]
    assert (weight.dtype, weight.item()) == (dtype, 0.5)
