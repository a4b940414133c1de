"""SCAFFOLD, with the paper's option II for the control variates.

Option II's c_i - c + (x - y) / (K * lr) is, under plain SGD, the mean of the client's gradients.
That mean is taken directly here, so that it stays a gradient under momentum or Adam, where the
distance moved is many times larger.

When the clients change, c is no longer the mean of theirs, and a control that has left with its
site cannot be subtracted. So all controls then begin again from zero, as a new generation.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from fedcore.errors import InvalidTask
from fedcore.formats import identifier
from fedcore.ports.stage import Capability, ClientContext, ServerContext, Stage, Total, Update
from fedcore.strategies.steps import OptimizerStepHook, ParameterGroup
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Layout, Specs, Weights

_PREFIX = "control/"
_CLIENTS, _GENERATION, _RENEWED = ":clients", ":generation", "renewed/"


@identifier("Scaffold")
class Scaffold(Strategy):
    """Cancels the drift of clients whose data differ (Karimireddy et al., 2020).

    It adds `c - c_i` to each gradient. A client's `c_i` is the mean of its last turn's gradients.
    That is the paper's option II under plain SGD, and stays sound under momentum, Adam or a
    schedule. As in the paper, `c` is the plain mean over all clients, so it aims at the unweighted
    mean of their losses.

    It suits clients that take part often. Traffic doubles, and each client keeps a state as large
    as the model; all states begin anew when the clients change. Sparse gradients become dense, so
    `SparseAdam` is refused.
    """

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(ControlVariates(), server_lr=server_lr)


@identifier("ControlVariates")
class ControlVariates(Stage, frozen=True, kw_only=True):
    capabilities = (
        Capability.ANNOUNCES | Capability.WRAPS_TRAINING | Capability.SENDS | Capability.ADDS_EXTRAS
    )

    def extras(self, layout: Layout) -> Specs:
        return {_PREFIX + name: spec for name, spec in _controls(layout).items()}

    def announce(self, server: ServerContext) -> Weights:
        state = server.state
        if state.setdefault(_CLIENTS, server.clients.digest) != server.clients.digest:
            state.clear()
            state |= {_CLIENTS: server.clients.digest, _GENERATION: server.round}
        controls = _server_controls(server)
        if _GENERATION not in state:
            return controls
        # Under new names, a site of release 0.1.0 fails rather than go on with its old control.
        renamed = {_RENEWED + name: control for name, control in controls.items()}
        return renamed | {_GENERATION: torch.tensor(state[_GENERATION])}

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        if _GENERATION in visit.announced:
            if visit.state.get(_GENERATION) != (generation := int(visit.announced[_GENERATION])):
                visit.state.clear()
            visit.state[_GENERATION] = generation
        return _Correction(visit).watching()

    def send(self, update: Update, visit: ClientContext) -> Update:
        extras = {key: spec.zeros() for key, spec in self.extras(visit.layout).items()}
        for name, control in _Correction.finish(update, visit).mean_gradients().items():
            extras[_PREFIX + name] = control - visit.state.get(name, 0)
            visit.state[name] = control
        return structs.replace(update, extras=update.extras | extras)

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        # New tensors, because the announced ones may still be in use.
        for name, control in _server_controls(server).items():
            server.state[name] = control + total.extras[_PREFIX + name] / server.population
        return delta


class _Correction(OptimizerStepHook):
    def __init__(self, visit: ClientContext) -> None:
        super().__init__("Scaffold", visit)
        self._rates = dict.fromkeys(self.parameters, 0.0)
        self._sums: Weights = {}  # Of the gradients, each times its step's rate.
        self._corrections: Weights = {}
        prefix = _RENEWED * (_GENERATION in visit.announced)
        for name, parameter in self.parameters.items():
            correction = visit.announced[prefix + name].cpu() - visit.state.get(name, 0)
            self._sums[name] = torch.zeros_like(parameter, dtype=correction.dtype)
            self._corrections[name] = torch.empty_like(self._sums[name]).copy_(correction)

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        for group in groups:
            if isinstance(group.optimizer, torch.optim.SparseAdam):
                raise InvalidTask(
                    "Scaffold corrects every row of a gradient, which SparseAdam cannot take. "
                    "Use Adam, or another strategy."
                )
            lr, scale = group.lr, group.gradient_scale
            for name, parameter in group.parameters.items():
                correction = self._corrections[name].to(parameter.device)
                if (gradient := _dense_gradient(parameter, correction)) is None:
                    continue
                self._sums[name] = self._sums[name].to(gradient.device)
                self._sums[name].add_(gradient, alpha=lr / scale)
                self._rates[name] += lr
                gradient.add_(correction, alpha=scale)
                if loss is not None:  # A line search must see the function that it descends.
                    drift = parameter.detach() - self.visit.weights[name].to(parameter.device)
                    loss = loss + (correction.conj() * drift).sum().real.item()
        return loss

    def mean_gradients(self) -> Weights:
        """For the parameters that were stepped."""
        return {
            name: (self._sums[name] / rate).cpu().contiguous()
            for name, rate in self._rates.items()
            if rate
        }


def _dense_gradient(parameter: Tensor, correction: Tensor) -> Tensor | None:
    """A parameter that this step's loss did not use still follows the other clients' gradients."""
    if parameter.grad is None and parameter.requires_grad and correction.any():
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


def _server_controls(server: ServerContext) -> Weights:
    specs, state = _controls(server.layout), server.state
    return {name: state[name] if name in state else spec.zeros() for name, spec in specs.items()}


def _controls(layout: Layout) -> Specs:
    return {name: spec.widened() for name, spec in layout.having("parameter").items()}
