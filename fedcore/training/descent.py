"""Steps of stochastic gradient descent, with or without a `torch.optim` optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedcore.weights.torch_private import foreach_add, foreach_add_, optimizers_are_watched


class Fusion(NamedTuple):
    """A step as the factors of one matrix product: `weight = keep * weight + rate * gradient`."""

    keep: float
    rate: float


def fusion(*, lr: float, momentum: float, weight_decay: float) -> Fusion | None:
    """None if momentum, or something that hooks optimizers, needs the gradient itself."""
    return (
        None
        if momentum or optimizers_are_watched()
        else Fusion(keep=1 - lr * weight_decay, rate=-lr)
    )


def stepper(
    parameters: list[Tensor], *, lr: float, momentum: float, weight_decay: float
) -> Callable[[], object]:
    """A function that takes one step from the parameters' gradients, as `torch.optim.SGD` does.

    On a small model an optimizer's bookkeeping costs as much as its arithmetic, so there is one
    only when something, such as FedProx, hooks optimizers. Both ways give the same bits.
    """
    if optimizers_are_watched():
        return torch.optim.SGD(parameters, lr, momentum=momentum, weight_decay=weight_decay).step
    velocities: dict[int, Tensor] = {}
    detached = [parameter.detach() for parameter in parameters]

    def step() -> None:
        places = [i for i, parameter in enumerate(parameters) if parameter.grad is not None]
        if not places:
            return
        weights = [detached[i] for i in places]
        changes = [grad for parameter in parameters if (grad := parameter.grad) is not None]
        if weight_decay:
            changes = list(foreach_add(changes, weights, alpha=weight_decay))
        if momentum:
            for i, change in zip(places, changes, strict=True):
                if i in velocities:
                    velocities[i].mul_(momentum).add_(change)
                else:
                    velocities[i] = change.clone()
            changes = [velocities[i] for i in places]
        foreach_add_(weights, changes, alpha=-lr)

    return step
