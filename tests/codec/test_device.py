"""The device pipeline, held to the host's own path byte for byte."""

import pytest
import torch

from fedcore.codec import decode, device, device_planes, encode, records
from fedcore.errors import CodecError
from fedcore.weights import devices
from tests.codec.samples import DTYPES, assert_same, model, noise

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_card)])
def place(request):
    return torch.device(request.param)


@pytest.fixture
def enter_pipeline(monkeypatch):
    """Call it to send CPU tensors through the pipeline too. It returns a log of the buckets."""

    def enter():
        log = []

        def logged(name, function):
            return lambda *args: log.append(name) or function(*args)

        monkeypatch.setattr(devices, "has_streams", lambda _: True)
        monkeypatch.setattr(device, "BUCKET_BYTES", 4 * 2**20)
        for name in ("split", "merge"):
            monkeypatch.setattr(device_planes, name, logged(name, getattr(device_planes, name)))
        return log

    return enter


def moved(tensors, place):
    made = {}
    return {name: made.setdefault(id(t), t.to(place)) for name, t in tensors.items()}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_model_gives_the_same_bytes_and_comes_back(place, enter_pipeline, threads):
    tensors, base = model()
    expected = encode(tensors, base)
    log = enter_pipeline()
    there, base = moved(tensors, place), moved(base, place)
    assert len({expected, encode(there, base, threads=threads)}) == 1
    assert_same(there, model()[0])
    found = decode(expected, base, device=place, threads=threads)
    assert_same(found, tensors)
    assert {tensor.device.type for tensor in found.values()} == {place.type}
    assert log.count("split") == log.count("merge") > 4
    assert_same(decode(expected, base, device=place, names=["bias"]), {"bias": tensors["bias"]})


@pytest.mark.parametrize("differenced", [False, True])
def test_every_dtype_gives_the_same_bytes_and_comes_back(place, enter_pipeline, differenced):
    def state(seed, place):
        data = {str(d): (d, noise(d, 5, 7, seed=seed).view(torch.uint8)) for d in DTYPES}
        return {name: raw.to(place).view(dtype).T for name, (dtype, raw) in data.items()}

    tensors, base = state(0, "cpu"), state(1, "cpu") if differenced else None
    expected = encode(tensors, base)
    log = enter_pipeline()
    assert encode(state(0, place), base) == expected
    assert_same(decode(expected, base, device=place), tensors)
    assert log


def test_the_next_bucket_is_under_way_before_this_one_is_compressed(enter_pipeline, monkeypatch):
    log, pack = enter_pipeline(), records.pack
    monkeypatch.setattr(records, "pack", lambda *args: log.append("pack") or pack(*args))
    encode({"w": torch.zeros(3 * 2**20)}, threads=1)
    assert log == ["split", "split", "pack", "pack", "split", "pack", "pack", "pack", "pack"]


def test_a_wrong_base_and_damage_are_detected(place, enter_pipeline):
    base = {"w": torch.ones(100, device=place)}
    data = encode({"w": base["w"] * 2}, base)
    enter_pipeline()
    with pytest.raises(CodecError, match="another base"):
        decode(data, {"w": -base["w"]}, device=place)
    with pytest.raises(CodecError, match="checksum"):
        decode(data[:-1] + bytes([data[-1] ^ 1]), base, device=place)


@needs_card
def test_work_that_is_still_queued_is_waited_for():
    matrix, result = torch.eye(4096, device="cuda"), torch.zeros(4096, 4096, device="cuda")
    for _ in range(50):
        result += matrix @ matrix
    assert torch.equal(decode(encode({"w": result}))["w"], 50 * torch.eye(4096))
