"""SCAFFOLD (Karimireddy et al., 2020), with the paper's option II for the control variates.

A client's control c_i estimates the way its own data pulls, and the server's c is their mean.
After each step the client moves a further -lr * (c - c_i). The correction goes around the
optimizer and not through the gradient, and option II measures c_i by how far the client moved,
so both are in the same units under momentum or Adam. With plain SGD this is the paper's rule.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec import structs

from fedcore.ports.stage import Server, Stage, Total, Update, Visit
from fedcore.strategies.steps import Group, Watcher
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Layout, Specs, Weights

_PREFIX = "control/"


class Scaffold(Strategy):
    """Cancels the drift of clients whose data differ, for twice the traffic."""

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(ControlVariates(), server_lr=server_lr)


class ControlVariates(Stage, frozen=True, kw_only=True):
    def extras(self, layout: Layout) -> Specs:
        return {_PREFIX + name: spec for name, spec in _controls(layout).items()}

    def announce(self, server: Server) -> Weights:
        specs = _controls(server.layout)
        return dict(server.state) or {name: spec.zeros() for name, spec in specs.items()}

    @contextmanager
    def training(self, visit: Visit) -> Iterator[None]:
        correction = _Correction(visit)
        with correction.watching():
            yield
        # Measured here, since by the time of `send` another stage may have rescaled the delta.
        visit.memory["changes"] = correction.control_changes()

    def send(self, update: Update, visit: Visit) -> Update:
        _Correction.finish(update, visit)
        changes: Weights = visit.memory.pop("changes")
        for name, change in changes.items():
            visit.state[name] = visit.state.get(name, 0) + change
        extras = {_PREFIX + name: change for name, change in changes.items()}
        return structs.replace(update, extras=update.extras | extras)

    def step(self, delta: Weights, total: Total, server: Server) -> Weights:
        # New tensors, because the announced ones may still be in use.
        for name, control in self.announce(server).items():
            server.state[name] = control + total.extras[_PREFIX + name] / server.population
        return delta


class _Correction(Watcher):
    def __init__(self, visit: Visit) -> None:
        super().__init__("Scaffold", visit)
        self._rates = dict.fromkeys(self.parameters, 0.0)  # The paper's K * lr, if lr is constant.
        self._corrections = {
            name: (visit.announced[name].cpu() - visit.state.get(name, 0)).to(parameter.device)
            for name, parameter in self.parameters.items()
        }

    def after(self, group: Group) -> None:
        lr = group.lr
        for name, parameter in group.parameters.items():
            if parameter.requires_grad:
                parameter.detach().sub_(self._corrections[name].to(parameter.device), alpha=lr)
                self._rates[name] += lr

    def control_changes(self) -> Weights:
        """The new c_i minus the old one: (x - y) / (K * lr) - c."""
        changes = {}
        for name, parameter in self.parameters.items():
            control, rate = self.visit.announced[name].cpu(), self._rates[name]
            moved = self.visit.weights[name].to(control) - parameter.detach().to(control)
            changes[name] = (
                moved / rate - control if rate else torch.zeros_like(moved)
            ).contiguous()
        return changes


def _controls(layout: Layout) -> Specs:
    return {name: spec.widened() for name, spec in layout.having("parameter").items()}
