import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore.codec import decode, encode
from fedcore.errors import CodecError
from tests.codec.samples import DTYPES, assert_same, bits, model, noise, weights

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(scope="module")
def update():
    tensors, base = model()
    return tensors, base, encode(tensors, base, threads=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_every_bit(dtype):
    def state(seed):
        matrix = noise(dtype, 9, 31, seed=seed)
        return {"matrix": matrix, "turned": matrix.T, "one": matrix[1, 2], "none": matrix[:0]}

    tensors = state(0)
    assert_same(decode(encode(tensors)), tensors)
    assert_same(decode(encode(tensors, state(1)), state(1)), tensors)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=4))
    tensor = noise(draw(st.sampled_from(DTYPES)), *shape, seed=draw(st.integers(0, 9)))
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


@settings(max_examples=60)
@given(*[st.dictionaries(st.sampled_from(["", "a", "é/\0", "\udc80"]), views())] * 2)
def test_any_views_under_any_names_against_any_base(tensors, base):
    assert_same(decode(encode(tensors, base), base), tensors)


@settings(max_examples=40)
@given(st.integers(0, 255), st.integers(1, 40), st.integers(0, 60), st.integers(16380, 16390))
def test_planes_of_any_spread_and_length(first, spread, outliers, length):
    draws = np.random.default_rng(spread)
    values = (first + draws.integers(spread, size=length)).astype(np.uint8)
    values[draws.integers(length, size=outliers)] = draws.integers(256, size=outliers)
    tensors = {"plane": torch.from_numpy(values)}
    assert_same(decode(encode(tensors)), tensors)


def test_lazy_conjugates_and_negations_are_resolved():
    phases = torch.complex(weights(5), weights(5, seed=1))
    tensors = {"plain": phases, "conjugate": phases.conj(), "negated": phases.conj().imag}
    found = decode(encode(tensors))
    assert torch.equal(found["conjugate"].imag, -phases.imag)
    assert torch.equal(found["negated"], -phases.imag)


@pytest.mark.parametrize("shape", [(2, 3, 150_001), (150_001, 3, 2), (7, 301, 311)])
def test_strides_do_not_change_the_bytes(shape):
    turned = weights(*shape).permute(2, 0, 1)
    assert len({encode({"w": turned}), encode({"w": turned.contiguous()})}) == 1


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_change_nothing_and_end(update, threads):
    tensors, base, data = update
    before = threading.active_count()
    assert len({data, encode(tensors, base, threads=threads)}) == 1
    assert_same(decode(data, base, threads=threads), tensors)
    assert threading.active_count() <= before


def test_the_input_is_left_alone():
    tensors, base = {"w": weights(20_000, dtype=torch.bfloat16)}, {"w": weights(20_000).bfloat16()}
    before = bits(tensors["w"].clone())
    encode(tensors), decode(encode(tensors, base), base)
    assert tensors["w"].untyped_storage().resizable()
    assert bits(tensors["w"]) == bits(base["w"]) == before


def test_results_are_writable_aligned_and_apart(update):
    _, base, data = update
    found = decode(data, base)
    assert found["head"] is found.pop("embedding")
    for number, tensor in enumerate(found.values()):
        assert tensor.is_contiguous() and tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.fill_(number)
    for number, tensor in enumerate(found.values()):
        assert torch.equal(tensor, torch.full_like(tensor, number))


def test_parameters_come_back_as_tensors_that_can_be_trained():
    found = decode(encode(dict(torch.nn.Linear(200, 200).named_parameters())))
    for tensor in found.values():
        tensor.requires_grad_().sum().backward()
        assert torch.equal(tensor.grad, torch.ones_like(tensor))


def test_tied_tensors_are_stored_once_but_equal_ones_are_not_tied():
    matrix = weights(100, 100)
    assert len(encode({"a": matrix, "b": matrix.detach()})) < len(encode({"a": matrix})) + 30
    found = decode(encode({"a": matrix, "b": matrix.clone()}))
    assert found["a"].data_ptr() != found["b"].data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_shrink_to_the_entropy_of_their_exponents(dtype):
    tensor = weights(500_000, dtype=dtype)
    shares = torch.frexp(tensor.float()).exponent.unique(return_counts=True)[1] / len(tensor)
    bound = len(tensor) * (dtype.itemsize - 1 - (shares * shares.log2()).sum() / 8)
    assert len(encode({"w": tensor})) < 1.006 * bound


def test_noise_is_stored_raw():
    tensor = noise(torch.float32, 100_000)
    assert 0 < len(encode({"w": tensor})) - tensor.nbytes < 80


def test_an_update_costs_what_changed():
    base = {"w": weights(1000, 500)}
    tensors = {"w": base["w"].clone()}
    assert len(encode(tensors, base)) < 400
    tensors["w"][:10] = weights(10, 500, seed=1)
    assert len(encode(tensors, base)) < 1.3 * tensors["w"][:10].nbytes


@pytest.mark.parametrize("name", ["embedding", "bias", "matrix", "transposed"])
def test_one_wrong_bit_in_the_base_is_detected(update, name):
    _, base, data = update
    wrong = base[name].contiguous().clone()
    wrong.view(-1).view(torch.uint8)[-2] ^= 1
    with pytest.raises(CodecError, match=f"another base.*{name}"):
        decode(data, base | {name: wrong})


@pytest.mark.parametrize("base", [None, {}, {"w": torch.ones(4)}, {"w": torch.ones(3).int()}])
def test_a_missing_base_is_named(base):
    with pytest.raises(CodecError, match=r"'w'.*base="):
        decode(encode({"w": torch.zeros(3)}, {"w": torch.ones(3)}), base)


def test_a_tensor_above_2_gib():
    tensor = torch.from_numpy(np.zeros(2**31 + 11, np.uint8))
    marks = torch.tensor([0, 2**31 - 1, 2**31, 2**31 + 10])
    tensor[marks] = 9
    found = decode(encode({"w": tensor}, threads=1), threads=1)["w"]
    assert found.shape == tensor.shape and found[marks].tolist() == [9] * 4
    assert np.count_nonzero(found.numpy()) == 4


def _freed():
    tensor = torch.ones(8)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: encode(torch.nn.Linear(1, 1)), "state_dict"),
        (lambda: encode({"w": torch.ones(1)}, [1]), "mapping"),
        (lambda: encode({1: torch.ones(1)}), "strings"),
        (lambda: encode({"w": np.ones(1)}), "ndarray"),
        (lambda: encode({"w": torch.eye(2).to_sparse()}), "to_dense"),
        (lambda: encode({"w": torch.ones(2, device="meta")}), "no data"),
        (lambda: encode({"w": torch.nn.UninitializedParameter()}), "no data"),
        (lambda: encode({"w": _freed()}), "no data"),
        (lambda: encode({}, threads=0), "threads"),
        (lambda: decode("weights.fct"), "use read"),
        (lambda: decode(encode({}), device="abacus"), "another device"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(CodecError, match=message):
        call()
