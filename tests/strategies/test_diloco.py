import torch
from pytest import approx

from fedcore.strategies import DiLoCo
from tests.strategies.toys import Bowl, path, run, sgd


def test_it_is_torchs_nesterov_on_the_mean_delta():
    bowls = [Bowl(8, 1, 3), Bowl(-4, 2, 2, examples=3)]
    w, expected = torch.zeros(1, dtype=torch.float64), []
    outer = torch.optim.SGD([w], 0.7, momentum=0.9, nesterov=True)
    for _ in range(6):
        ends = [b.centre + (w - b.centre) * (1 - 0.1 * b.curvature) ** b.steps for b in bowls]
        w.grad = w - (ends[0] + 3 * ends[1]) / 4
        outer.step()
        expected.append(w.item())
    assert path(DiLoCo(), bowls, sgd(0.1), 6) == approx(expected)


def test_buffers_keep_their_plain_mean():
    assert run(DiLoCo(), [Bowl(1), Bowl(3)], rounds=2).weights["seen"].item() == 4
