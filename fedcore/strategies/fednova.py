"""FedNova: normalized averaging."""

from contextlib import AbstractContextManager

import torch
from msgspec import structs
from torch.optim import Optimizer

from fedcore.formats import identifier
from fedcore.ports.stage import Capability, ClientContext, ServerContext, Stage, Total, Update
from fedcore.strategies.steps import OptimizerStepHook, ParameterGroup
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Layout, Specs, TensorSpec, Weights

_WORK = "fednova/work"
"""A client's work times its examples, and then its examples."""


@identifier("FedNova")
class FedNova(Strategy):
    """Keeps a client that takes more steps from counting for more (Wang et al., 2020).

    A client's delta is a weighted sum of its gradients, and its *work* is the sum of those weights.
    That is measured from its steps, rates and momentum, and leaves out FedProx's term. The client
    sends its delta divided by its work, and the server multiplies the mean by the mean work. When
    all clients do the same work, this equals FedAvg.
    """

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(NormalizedSteps(), server_lr=server_lr)


@identifier("NormalizedSteps")
class NormalizedSteps(Stage, frozen=True, kw_only=True):
    capabilities = Capability.WRAPS_TRAINING | Capability.SENDS | Capability.ADDS_EXTRAS

    def extras(self, layout: Layout) -> Specs:
        return {_WORK: TensorSpec((2,), "float64")}

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        return _StepCounter(visit).watching()

    def send(self, update: Update, visit: ClientContext) -> Update:
        work = _StepCounter.finish(update, visit).work
        if work:
            for name in visit.layout.having("parameter"):
                update.delta[name].div_(work)
        report = torch.tensor([work * update.examples, update.examples], dtype=torch.float64)
        return structs.replace(update, extras=update.extras | {_WORK: report})

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        work, examples = total.extras[_WORK].tolist()
        for name in server.layout.having("parameter"):
            delta[name].mul_(work / max(examples, 1))
        return delta


class _StepCounter(OptimizerStepHook):
    """Follows how far each parameter group would move under a constant gradient of 1."""

    def __init__(self, visit: ClientContext) -> None:
        super().__init__("FedNova", visit)
        self._velocities: dict[str, tuple[Optimizer, float]] = {}
        self._distances: dict[str, float] = {}

    @property
    def work(self) -> float:
        return max(self._distances.values(), default=0.0)

    def after(self, group: ParameterGroup) -> None:
        key = next(iter(group.parameters))
        momentum = float(group.settings.get("momentum") or 0)
        owner, velocity = self._velocities.get(key, (None, 0.0))
        if momentum and owner is group.optimizer:
            velocity = momentum * velocity + 1 - float(group.settings.get("dampening", 0))
        else:
            velocity = 1.0
        self._velocities[key] = group.optimizer, velocity
        stride = 1 + momentum * velocity if group.settings.get("nesterov") else velocity
        self._distances[key] = self._distances.get(key, 0.0) + group.lr * stride
