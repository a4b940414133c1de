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

_MEAN = 1
"""The kernels' code for `reduction="mean"`."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_aten = torch.ops.aten


class DenseClassifier:
    """A `Sequential` of linear layers with ReLUs between them, under cross-entropy."""

    def __init__(self, layers: Sequence[nn.Linear], *, flattens: bool) -> None:
        self._layers = [(layer.weight, layer.bias) for layer in layers]
        self._flattens = flattens
        self._one = torch.ones(())

    @classmethod
    def of(cls, model: nn.Module, loss: Any) -> "DenseClassifier | None":
        """None unless the model and the loss are exactly that, with nothing hooked into them."""
        if type(model) is not nn.Sequential or not _is_cross_entropy(loss):
            return None
        modules: list[Any] = list(model)
        flattens = bool(modules) and type(modules[0]) is nn.Flatten
        if flattens and (modules[0].start_dim, modules[0].end_dim) != (1, -1):
            return None
        layers = modules[flattens::2]
        kinds = [nn.Linear, nn.ReLU] * len(layers)
        if not layers or [type(module) for module in modules[flattens:]] != kinds[:-1]:
            return None
        parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
        plain = (
            len(set(map(id, parameters))) == len(parameters)
            and all(map(_is_plain, parameters))
            and not any(map(_is_hooked, [model, *modules]))
            and not any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)
            and not torch.is_autocast_enabled("cpu")
        )
        return cls(layers, flattens=flattens) if plain else None

    def takes(self, batch: Any) -> bool:
        """Whether the batch is rows of inputs with a class number for each."""
        match batch:
            case (Tensor() as x, Tensor() as y):
                rows = x.ndim == 2 or (self._flattens and x.ndim > 2)
                return rows and x.layout is torch.strided and (y.ndim, y.dtype) == (1, torch.int64)
        return False

    @torch.no_grad()
    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Set each parameter's `grad`, and return the loss."""
        inputs = [x.flatten(1)]
        for weight, bias in self._layers[:-1]:
            inputs.append(linear(inputs[-1], weight, bias).relu_())
        scores = linear(inputs[-1], *self._layers[-1]).log_softmax(1)
        against = (scores, y, None, _MEAN, IGNORED)
        loss, counted = _aten.nll_loss_forward.default(*against)
        grad = _aten.nll_loss_backward.default(self._one, *against, counted)
        grad = torch._log_softmax_backward_data(grad, scores, 1, scores.dtype)
        for weight, bias in reversed(self._layers):
            below = inputs.pop()
            weight.grad, bias.grad = grad.t().mm(below), grad.sum(0)
            if inputs:
                grad = _aten.threshold_backward.default(grad.mm(weight), below, 0)
        return cast(Tensor, loss)

    @torch.no_grad()
    def backward_stacked(self, parameters: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
        """The same for many clients, along the first axis of all three. No target is ignored."""
        layers = list(zip(parameters[::2], parameters[1::2], strict=True))
        inputs = [x.flatten(2)]
        for weight, bias in layers:
            outputs = torch.baddbmm(bias.unsqueeze(1), inputs[-1], weight.mT)
            inputs.append(outputs if weight is layers[-1][0] else outputs.relu_())
        scores, right = inputs.pop().log_softmax(2), y.unsqueeze(2)
        losses = scores.gather(2, right).mean((1, 2)).neg_()
        grad = (
            scores.exp_().scatter_add_(2, right, scores.new_full(right.shape, -1)).div_(y.shape[1])
        )
        for weight, bias in reversed(layers):
            below = inputs.pop()
            weight.grad, bias.grad = torch.bmm(grad.mT, below), grad.sum(1)
            if inputs:
                grad = _aten.threshold_backward.default(grad.bmm(weight), below, 0)
        return losses


def _is_cross_entropy(loss: Any) -> bool:
    if type(loss) is not nn.CrossEntropyLoss or _is_hooked(loss):
        return loss is cross_entropy
    settings = (loss.reduction, loss.ignore_index, loss.label_smoothing)
    return loss.weight is None and settings == ("mean", IGNORED, 0)


def _is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)


def _is_plain(parameter: Any) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.requires_grad
        and parameter.is_cpu
        and parameter.dtype is torch.float32
        and parameter.is_contiguous()
        and not parameter._backward_hooks
        and not parameter._post_accumulate_grad_hooks
    )
