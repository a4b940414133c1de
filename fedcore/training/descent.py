"""Steps of gradient descent, with or without a `torch.optim` optimizer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidTask
from fedcore.ports.plan import ENDLESS
from fedcore.settings.checks import did_you_mean
from fedcore.settings.signatures import signature_of
from fedcore.weights.torch_private import foreach_add, foreach_add_, optimizers_are_watched

DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}
"""The share of the learning rate that is left, by the share of the rounds that is done."""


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


def optimizer_named(name: str) -> type[Optimizer]:
    known = {n: kind for n, kind in vars(torch.optim).items() if isinstance(kind, type)}
    del known["Optimizer"]
    for own, kind in known.items():
        if own.lower() == name.lower():
            return kind
    fix = did_you_mean(name, known) or " Pass its class instead."
    raise InvalidInput(f"torch.optim has no optimizer {name!r}.{fix}")


class Optimization:
    """One turn's optimizer, and the schedule of its learning rate."""

    def __init__(
        self,
        parameters: list[Tensor],
        build: Callable[..., Any],
        rates: Mapping[str, float],
        schedule: str | Callable[..., Any] | None,
    ) -> None:
        try:
            self._optimizer = build(parameters, **rates)
        except (TypeError, ValueError) as error:
            given = "".join(f", {name}={value}" for name, value in rates.items())
            raise InvalidTask(
                f"optimizer(parameters{given}) fails: {error}. Leave out the settings that it "
                "does not take, and give it others with functools.partial."
            ) from error
        if not isinstance(self._optimizer, Optimizer):
            raise InvalidTask(
                f"optimizer gave a {type(self._optimizer).__name__}. Pass a class of torch.optim, "
                "or a function from the parameters to an optimizer."
            )
        closure = signature_of(self._optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._decay = DECAYS[schedule] if isinstance(schedule, str) else None
        self._scheduler = _scheduler(schedule, self._optimizer) if callable(schedule) else None

    def begin(self, context: Context) -> None:
        if self._decay is None:
            return
        if context.rounds == ENDLESS:
            raise InvalidTask(
                "This schedule falls until the last round, and the run has none. Set rounds=, or "
                'pass config=lambda round: {"lr": ...} instead.'
            )
        for group in self._optimizer.param_groups:
            group["lr"] *= self._decay((context.round - 1) / context.rounds)

    def step(self, backward: Callable[[], Any]) -> None:
        """`backward` sets the gradients and returns the loss. L-BFGS calls it many times."""
        if self._needs_closure:
            self._optimizer.step(backward)
        else:
            backward()
            self._optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()


def _scheduler(build: Callable[..., Any], optimizer: Optimizer) -> Any:
    example = "functools.partial(torch.optim.lr_scheduler.StepLR, step_size=10)"
    try:
        scheduler = build(optimizer)
    except TypeError as error:
        raise InvalidTask(f"schedule(optimizer) fails: {error}. Pass, say, {example}.") from error
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InvalidTask(
            "ReduceLROnPlateau follows a metric from round to round, which no client sees. "
            'Pass Federation(config={"lr": ...}, schedules=schedules.Plateau("lr")) instead.'
        )
    if not hasattr(scheduler, "step"):
        raise InvalidTask(f"schedule gave a {type(scheduler).__name__}. Pass, say, {example}.")
    return scheduler


class LossScaler:
    """Keeps fp16's small gradients from vanishing.

    `torch.amp.GradScaler` finds its scale by skipping steps, and would do so anew in each short
    turn. This repeats the backward pass instead.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._scale = 2.0**16

    def backward(self, loss: Tensor) -> None:
        while True:
            (loss * self._scale).backward(retain_graph=True)
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            sums = [gradient.div_(self._scale).sum() for gradient in gradients]
            if self._scale == 1 or torch.stack(sums).isfinite().all():
                return
            self._scale /= 2
            for parameter in self._parameters:
                parameter.grad = None
