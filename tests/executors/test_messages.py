import torch

from fedcore.weights import Weights, weights_sha256
from fedcore.work import messages


def test_any_tensor_comes_back_bit_for_bit_without_a_copy():
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "scalar": torch.tensor(float("nan"), dtype=torch.float64),
        "empty": torch.empty(0, 3),
        "strided": torch.arange(12, dtype=torch.bfloat16).view(3, 4).t(),
        "complex": torch.tensor([1 + 2j]).conj(),
    }
    frame = messages.as_tensor(("note", tensors))
    note, found = messages.decode(frame, tuple[str, Weights])
    assert (note, weights_sha256(found)) == ("note", weights_sha256(tensors))
    frame.zero_()
    assert not found["strided"].any()


def test_tensors_that_are_all_empty_come_back():
    found = messages.decode(messages.encode({"a": torch.empty(0, 3, dtype=torch.int8)}), Weights)
    assert (found["a"].shape, found["a"].dtype) == ((0, 3), torch.int8)
