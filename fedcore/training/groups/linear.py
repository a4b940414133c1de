"""A linear layer whose weight takes its step from its inputs and errors, without a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedcore.training.groups.stacked import StackedTensor
from fedcore.training.groups.steps import GroupStep


class GroupLinear:
    uses: list[tuple[Tensor, Tensor]]
    """The inputs and the gradients of the outputs, of each call in this step."""

    def __call__(self, step: GroupStep, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`weight` is the model's parameter, which gets no gradient. The bias is each client's."""
        rows = x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1])
        outputs: Tensor = _Product.apply(rows, weight, bias, self, step)  # type: ignore[no-untyped-call]
        return outputs if x.ndim == 3 else outputs.view(*x.shape[:-1], -1)

    def times(self, step: GroupStep, x: Tensor, *, backward: bool) -> Tensor:
        """Each client's rows times its own matrix: transposed on the way forward."""
        raise NotImplementedError

    def taken(self) -> list[Tensor]:
        """This step's inputs and errors, as (clients, rows, width)."""
        uses, self.uses = self.uses, []
        return [
            each[0] if len(each) == 1 else torch.cat(each, 1) for each in zip(*uses, strict=True)
        ]


class StackedLinear(GroupLinear):
    def __init__(self, stack: StackedTensor) -> None:
        self._stack, self.uses = stack, []

    def times(self, step: GroupStep, x: Tensor, *, backward: bool) -> Tensor:
        matrices = self._stack.of(step.who)
        return torch.bmm(x, matrices if backward else matrices.mT)

    def leaves(self) -> list[Tensor]:
        return []

    def step(self, step: GroupStep, gradients: Sequence[Tensor | None]) -> None:
        (inputs, errors), rates = self.taken(), self._stack.rates
        if isinstance(step.who, slice) and not rates.moves_without_gradient:
            self._stack.of(step.who).baddbmm_(errors.mT, inputs, alpha=-rates.lr)
        else:
            self._stack.step(step.who, torch.bmm(errors.mT, inputs))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: GroupLinear,
        step: GroupStep,
    ) -> Tensor:
        context.save_for_backward(x)
        context.layer, context.step = layer, step
        outputs = layer.times(step, x, backward=False)
        return outputs if bias is None else outputs.add_(bias.unsqueeze(1))

    @staticmethod
    def backward(context: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        layer, wanted = context.layer, context.needs_input_grad
        layer.uses.append((*context.saved_tensors, error))
        onward = layer.times(context.step, error, backward=True) if wanted[0] else None
        return onward, None, error.sum(1) if wanted[2] else None, None, None
