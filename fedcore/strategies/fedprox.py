"""FedProx: a penalty that keeps clients near the global weights."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fedcore.formats import identifier
from fedcore.ports.groups import ProximalStage
from fedcore.ports.stage import Capability, ClientContext, Update
from fedcore.settings.checks import number
from fedcore.strategies.steps import OptimizerStepHook, ParameterGroup
from fedcore.strategies.strategy import Strategy


@identifier("FedProx")
class FedProx(Strategy):
    """Pulls each client towards the global weights, with strength `mu` (Li et al., 2020).

    A client minimizes its loss plus `mu / 2 * |w - global|**2`. So `mu * (w - global)` is added to
    each gradient just before the optimizer's step, which is after any clipping. With a closure, as
    for L-BFGS, the penalty is also added to the closure's loss. It skips a parameter without a
    gradient, and the rows that a sparse gradient leaves out.
    """

    def __init__(self, mu: float, *, server_lr: float = 1.0) -> None:
        super().__init__(Proximal(mu=number("mu", mu, at_least=0)), server_lr=server_lr)


@identifier("Proximal")
class Proximal(ProximalStage, frozen=True, kw_only=True):
    capabilities = Capability.WRAPS_TRAINING | Capability.SENDS

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        return _ProximalGradient(self.mu, visit).watching()

    def send(self, update: Update, visit: ClientContext) -> Update:
        _ProximalGradient.finish(update, visit)
        return update


class _ProximalGradient(OptimizerStepHook):
    def __init__(self, mu: float, visit: ClientContext) -> None:
        super().__init__("FedProx", visit)
        self._mu = mu
        self._anchors = {n: visit.weights[n].to(p.device) for n, p in self.parameters.items()}

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        for group in groups:
            mu = self._mu * group.gradient_scale
            for name, parameter in group.parameters.items():
                if (gradient := parameter.grad) is None:
                    continue
                drift = parameter.detach() - self._anchors[name].to(parameter.device)
                if loss is not None:  # A line search must see the function that it descends.
                    loss = loss + self._mu / 2 * torch.linalg.vector_norm(drift).item() ** 2
                if gradient.is_sparse:
                    drift = drift.sparse_mask(gradient.coalesce())
                gradient.add_(drift, alpha=mu)
        return loss
