import pytest
import torch

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.ports.stage import Update
from fedcore.privacy.secure.fixedpoint import FixedPoint
from fedcore.weights import TensorSpec


def specs(tensors):
    return {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}


def summed(encoding, delta, weight, extras=None):
    extras = extras or {}
    update = Update(client=0, examples=weight, weight=weight, delta=delta, extras=extras)
    words = sum(encoding.encode(update, specs(delta)) for _ in range(encoding.clients))
    return encoding.decode(words, tuple(range(encoding.clients)), specs(delta), specs(extras))


@pytest.mark.parametrize(("clients", "examples", "limit"), [(16, 60_000, 1000), (16, 65_536, 8)])
def test_every_client_at_both_limits_does_not_overflow(clients, examples, limit):
    encoding = FixedPoint(clients=clients, max_value=limit, max_examples=examples)
    delta = {"w": torch.tensor([limit, -limit, 2.0**-12, 0])}
    total = summed(encoding, delta, examples)
    assert total.weight == clients * examples
    assert torch.equal(total.delta["w"] / total.weight, delta["w"])


def test_complex_empty_and_scalar_tensors_and_extras_survive():
    encoding = FixedPoint(clients=3, max_value=10, max_examples=10)
    delta = {"z": torch.tensor([[1 - 2j]]), "none": torch.zeros(0, 3), "one": torch.tensor(0.5)}
    extras = {"n": torch.tensor([2**61 + 1, -5]), "f": torch.tensor([70.25], dtype=torch.float64)}
    total = summed(encoding, delta, 2, extras)
    torch.testing.assert_close(total.delta, {n: 6 * t for n, t in delta.items()}, rtol=0, atol=0)
    torch.testing.assert_close(total.extras, {n: 3 * t for n, t in extras.items()}, rtol=0, atol=0)


def test_rounding_never_lengthens_an_update():
    encoding = FixedPoint(clients=1, max_value=2**26, max_examples=2**20)
    values = torch.linspace(-1e-3, 1e-3, 1001)
    lost = values.abs() - summed(encoding, {"w": values}, 1).delta["w"].abs()
    assert lost.min() >= 0
    assert 0 < lost.max() < 2.0**-encoding.fraction_bits


@pytest.mark.parametrize("value", [8.001, -8.001, float("nan"), float("inf")])
def test_a_value_out_of_range_is_reported(value):
    encoding = FixedPoint(clients=2, max_value=8, max_examples=10)
    with pytest.raises(InvalidUpdate, match=r"'w' has values out of .* range of ±8"):
        summed(encoding, {"w": torch.tensor([0, value])}, 1)


def test_too_many_examples_and_too_little_headroom_are_reported():
    with pytest.raises(InvalidUpdate, match="max_examples=10 "):
        summed(FixedPoint(clients=2, max_value=8, max_examples=10), {"w": torch.zeros(1)}, 11)
    with pytest.raises(InvalidInput, match="64 bits cannot hold a sum over 1,000 clients"):
        FixedPoint(clients=1000, max_value=1e6, max_examples=10**6)
