import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from fedcore.training import mlp
from fedcore.training.dense import DenseClassifier

SIZES = st.integers(1, 40)


@settings(max_examples=150)
@given(
    rows=SIZES, inputs=SIZES, hidden=st.lists(SIZES, max_size=3), classes=SIZES, skip=st.booleans()
)
def test_has_the_bits_of_autograd(rows, inputs, hidden, classes, skip):
    torch.manual_seed(rows)
    model = mlp((inputs,), classes, hidden=hidden)
    x, y = torch.randn(rows, inputs), torch.randint(classes, (rows,))
    if skip:
        y[1::3] = -100
    loss = cross_entropy(model(x), y)
    expected = torch.autograd.grad(loss, list(model.parameters()))
    assert torch.equal(DenseClassifier.of(model, nn.CrossEntropyLoss()).backward(x, y), loss)
    assert all(map(torch.equal, (p.grad for p in model.parameters()), expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(nn.ReLU()),
        lambda model: model.insert(2, nn.Dropout()),
        lambda model: model.double(),
        lambda model: model[1].weight.requires_grad_(False),
        lambda model: model[1].weight.register_hook(torch.sign),
        lambda model: model[2].register_forward_hook(print),
        lambda model: setattr(model[1], "bias", None),
        lambda model: setattr(model[3], "weight", model[1].weight),
        lambda model: setattr(model[0], "start_dim", 2),
        lambda model: nn.utils.parametrizations.weight_norm(model[1]),
    ],
)
def test_any_other_model_is_left_to_autograd(change):
    model = mlp((3,), 3, hidden=[3])
    assert DenseClassifier.of(model, cross_entropy) is not None
    change(model)
    assert DenseClassifier.of(model, cross_entropy) is None


def test_any_other_loss_or_batch_is_left_to_autograd():
    model = mlp((3,), 3)
    for loss in (mse_loss, None, nn.CrossEntropyLoss(label_smoothing=0.1)):
        assert DenseClassifier.of(model, loss) is None
    dense, x = DenseClassifier.of(model, cross_entropy), torch.ones(2, 3)
    assert dense.takes([x, torch.tensor([0, 1])])
    assert not dense.takes((x, x.softmax(1)))
    assert not dense.takes({"input": x, "y": torch.tensor([0, 1])})
