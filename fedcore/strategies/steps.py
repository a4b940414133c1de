"""Changing the gradients of any trainer, from a stage's `training` hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fedcore.errors import InvalidTask
from fedcore.ports.stage import ClientContext
from fedcore.work.examples import length_of
from fedcore.work.steps import OptimizerStepHook, ParameterGroup

__all__ = ["OptimizerStepHook", "ParameterGroup", "adding_to_gradients"]

Term = Callable[[str, Tensor], Tensor]


@contextmanager
def adding_to_gradients(algorithm: str, visit: ClientContext, term: Term) -> Iterator[None]:
    """Add a term to the gradients before each step of any torch optimizer.

    Return it from `Stage.training`. It allows for closures and gradient scalers. Sparse gradients
    become dense, so `SparseAdam` is refused. For other changes, subclass `OptimizerStepHook`.

    Args:
        algorithm: The name to give in errors, as when a trainer takes no optimizer step.
        visit: The hook's argument.
        term: `term(name, value)` gives what to add for each parameter that travels.
    """
    hook = _AddedTerm(algorithm, visit, term)
    with hook.installed():
        yield
    counted = visit.result.examples if visit.result else None
    rows = length_of(visit.workload.data.train) if counted is None else counted
    hook.check(had_rows=rows != 0)


class _AddedTerm(OptimizerStepHook):
    def __init__(self, algorithm: str, visit: ClientContext, term: Term) -> None:
        super().__init__(algorithm, visit)
        self._term = term

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        for group in groups:
            if isinstance(group.optimizer, torch.optim.SparseAdam):
                raise InvalidTask(
                    f"{self._algorithm} changes every row of a gradient, which SparseAdam cannot "
                    "take. Use Adam, or another strategy."
                )
            for name, parameter in group.parameters.items():
                if not parameter.requires_grad:
                    continue
                value, gradient = parameter.detach(), parameter.grad
                added = self._term(name, value.to(self.visit.context.device)).to(value)
                parameter.grad = (
                    torch.zeros_like(value) if gradient is None else gradient.to_dense()
                )
                parameter.grad.add_(added, alpha=group.gradient_scale)
                if loss is not None:
                    loss = loss + self._integral(name, value, added)
        return loss

    def _integral(self, name: str, value: Tensor, added: Tensor) -> float:
        """A line search must see the function that it descends. This is exact for a linear term."""
        start = self.visit.weights[name].to(value)
        slope = (added + self._term(name, start).to(value)) / 2
        return float((slope.conj() * (value - start)).sum().real)
