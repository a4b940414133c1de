"""Gradients of a plain multilayer classifier, without autograd.

At the batch sizes of federated learning, recording and replaying a graph takes a third to a half
of such a model's step. This calls the very kernels that autograd would, so the bits are the same.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from fedcore.training.batches import IGNORED
from fedcore.training.descent import Fusion
from fedcore.weights import torch_private

_MEAN = 1
"""The kernels' code for `reduction="mean"`."""
_aten = torch.ops.aten


class DenseClassifier:
    """A `Sequential` that ends in linear layers with ReLUs between them, under cross-entropy.

    With a `fusion`, a matrix takes its step in the product that would have made its gradient. That
    spares two of its three passes through memory, and rounds differently.
    """

    def __init__(
        self,
        layers: Sequence[nn.Linear],
        *,
        flattens: bool,
        front: Sequence[nn.Module] = (),
        fusion: Fusion | None = None,
    ) -> None:
        self._layers = [(layer.weight, layer.bias) for layer in layers]
        self._flattens = flattens
        self._front = _pooling_first(front)
        self._fusion = fusion
        self._one = torch.ones(())

    @classmethod
    def of(
        cls, model: nn.Module, loss: Any, *, fusion: Fusion | None = None, any_front: bool = False
    ) -> "DenseClassifier | None":
        """None unless the model and the loss are exactly that, with nothing hooked into them.

        With `any_front`, other layers may come before the `Flatten`, and autograd handles those.
        """
        if not torch_private.SKIPS_AUTOGRAD:
            return None
        if type(model) is not nn.Sequential or not is_cross_entropy(loss):
            return None
        modules: list[Any] = list(model)
        cut = max((i for i, each in enumerate(modules) if type(each) is nn.Flatten), default=0)
        front, own = modules[:cut], modules[cut:]
        if front and not any_front:
            return None
        flattens = bool(own) and type(own[0]) is nn.Flatten
        if flattens and (own[0].start_dim, own[0].end_dim) != (1, -1):
            return None
        layers = own[flattens::2]
        kinds = [nn.Linear, nn.ReLU] * len(layers)
        if not layers or [type(module) for module in own[flattens:]] != kinds[:-1]:
            return None
        parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
        others = {id(p) for module in front for p in module.parameters()}
        plain = (
            len(set(map(id, parameters)) - others) == len(parameters)
            and all(map(_is_ordinary, parameters))
            and not any(map(_is_hooked, [model, *own]))
            and not torch.is_autocast_enabled("cpu")
        )
        return cls(layers, flattens=flattens, front=front, fusion=fusion) if plain else None

    def takes(self, batch: Any) -> bool:
        """Whether the batch is rows of inputs with a class number for each."""
        match batch:
            case (Tensor() as x, Tensor() as y):
                rows = x.ndim == 2 or (self._flattens and x.ndim > 2)
                return rows and x.layout is torch.strided and (y.ndim, y.dtype) == (1, torch.int64)
        return False

    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Set the `grad` of each parameter that has not taken its step, and return the loss."""
        for module in self._front:
            x = module(x)
        onward = bool(self._front) and x.requires_grad
        with torch.no_grad():
            inputs = [x.flatten(1)]
            for weight, bias in self._layers[:-1]:
                inputs.append(linear(inputs[-1], weight, bias).relu_())
            scores = linear(inputs[-1], *self._layers[-1]).log_softmax(1)
            against = (scores, y, None, _MEAN, IGNORED)
            loss, counted = _aten.nll_loss_forward.default(*against)
            grad = _aten.nll_loss_backward.default(self._one, *against, counted)
            grad = torch_private.log_softmax_backward(grad, scores, 1, scores.dtype)
            grad = self._descend(inputs, grad, onward=onward)
        if onward:  # In another layout than its input's, a pool would copy everything twice.
            x.backward(torch.empty_like(x).copy_(grad.view(x.shape)))
        return cast(Tensor, loss)

    def _descend(self, inputs: list[Tensor], grad: Tensor, *, onward: bool) -> Tensor:
        """From the last layer to the first. If `onward`, it returns the first one's input's."""
        for weight, bias in reversed(self._layers):
            above, below = grad, inputs.pop()
            if inputs:
                grad = _aten.threshold_backward.default(above.mm(weight), below, 0)
            elif onward:
                grad = above.mm(weight)
            bias.grad = above.sum(0)
            if (fusion := self._fusion) is None:
                weight.grad = above.T.mm(below)
            else:
                weight.addmm_(above.T, below, beta=fusion.keep, alpha=fusion.rate)
        return grad


def _pooling_first(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """A ReLU and a max pool commute, and after the pool the ReLU has far less to do."""
    ordered = list(modules)
    for place in range(len(ordered) - 1):
        pair = ordered[place : place + 2]
        if list(map(type, pair)) == [nn.ReLU, nn.MaxPool2d] and not any(map(_is_hooked, pair)):
            ordered[place : place + 2] = pair[::-1]
    return ordered


def is_cross_entropy(loss: Any) -> bool:
    if type(loss) is not nn.CrossEntropyLoss or _is_hooked(loss):
        return loss is cross_entropy
    settings = (loss.reduction, loss.ignore_index, loss.label_smoothing)
    return loss.weight is None and settings == ("mean", IGNORED, 0)


def _is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or torch_private.is_hooked(module)


def _is_ordinary(parameter: Any) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.requires_grad
        and parameter.is_cpu
        and parameter.dtype is torch.float32
        and parameter.is_contiguous()
        and not any(torch_private.tensor_hooks(parameter))
    )
