"""FedDyn (Acar et al., 2021). With d the sum of a client's deltas so far, it adds
alpha * (w - global + d) to its gradients, and the server adds the clients' mean d to its step."""

from contextlib import AbstractContextManager

import torch

from fedcore.errors import UnsoundMix
from fedcore.formats import identifier
from fedcore.ports.stage import Capability, ClientContext, ServerContext, Total, Update
from fedcore.settings.checks import number
from fedcore.strategies.steps import adding_to_gradients
from fedcore.strategies.strategy import EqualWeights, Strategy
from fedcore.weights import Weights


@identifier("FedDyn")
class FedDyn(Strategy):
    """Moves each client's optimum to the federation's, with no further traffic."""

    def __init__(self, alpha: float = 0.01, *, server_lr: float = 1.0) -> None:
        super().__init__(DynamicPenalty(alpha=number("alpha", alpha, above=0)), server_lr=server_lr)


@identifier("DynamicPenalty")
class DynamicPenalty(EqualWeights, frozen=True, kw_only=True):
    capabilities = Capability.ANNOUNCES | Capability.WRAPS_TRAINING | Capability.SENDS

    alpha: float

    def announce(self, server: ServerContext) -> Weights:
        """The sums begin anew when the clients change, since one that left took its own along."""
        if server.state.get("clients") != server.clients.digest:
            server.state |= {"clients": server.clients.digest, "since": server.round, "sums": {}}
        return {"since": torch.tensor(server.state["since"])}

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        if visit.state.get("since") != (since := int(visit.announced["since"])):
            visit.state |= {"since": since, "sums": {}}
        anchor = {n: visit.weights[n] - d.to(visit.context.device) for n, d in _sums(visit).items()}
        return adding_to_gradients("FedDyn", visit, lambda name, w: self.alpha * (w - anchor[name]))

    def send(self, update: Update, visit: ClientContext) -> Update:
        visit.state["sums"] = {n: d + update.delta[n].cpu() for n, d in _sums(visit).items()}
        return update

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        if not total.delta:
            raise UnsoundMix("FedDyn needs the plain mean of the updates. Drop the robust rule.")
        sums = {n: d + delta[n] * total.weight for n, d in _sums(server).items()}
        server.state["sums"] = sums
        return delta | {name: delta[name] + d / server.population for name, d in sums.items()}


def _sums(side: ClientContext | ServerContext) -> Weights:
    specs = side.layout.having("parameter")
    return side.state["sums"] or {name: spec.widened().zeros() for name, spec in specs.items()}
