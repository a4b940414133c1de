"""The tests of the codec's pipeline, on the device."""

import pytest
import torch

from fedcore.codec import decode, encode
from tests.codec import test_device as pipeline
from tests.codec.samples import assert_same, model
from tests.devices.accelerated import DEVICE, KIND

pytestmark = pipeline.pytestmark
enter_pipeline = pipeline.enter_pipeline
test_a_model = pipeline.test_a_model_gives_the_same_bytes_and_comes_back
test_every_dtype = pipeline.test_every_dtype_gives_the_same_bytes_and_comes_back
test_damage = pipeline.test_a_wrong_base_and_damage_are_detected


@pytest.fixture
def place():
    return torch.device(DEVICE)


def test_tensors_of_several_devices_give_the_same_bytes(device):
    tensors, base = (
        {name: t for name, t in state.items() if t.dtype != torch.float64} for state in model()
    )
    places, made = [device, "cpu", f"{KIND}:0"], {}
    mixed = {n: made.setdefault(id(t), t.to(places[len(made) % 3])) for n, t in tensors.items()}
    data = encode(tensors, base)
    assert len({data, encode(mixed, pipeline.moved(base, device))}) == 1
    found = decode(data, base, device=device)
    assert_same(found, tensors)
    assert {str(tensor.device) for tensor in found.values()} == {device}
