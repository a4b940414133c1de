"""FedDyn: a penalty that each client adapts from its own earlier deltas."""

from contextlib import AbstractContextManager

import torch
from msgspec import structs

from fedcore.formats import identifier
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    ReceiveContext,
    ServerContext,
    Stage,
    Total,
    Update,
)
from fedcore.settings.checks import number
from fedcore.strategies.steps import adding_to_gradients
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights


@identifier("FedDyn")
class FedDyn(Strategy):
    """Moves each client's optimum to the federation's, with no more traffic (Acar et al., 2021).

    It adds `alpha * (w - global + d_i)` to each gradient, where `d_i` is the sum of the client's
    earlier deltas. The server adds the mean `d_i` of all clients to the round's mean delta. As in
    the paper, clients count equally.

    Each client keeps a state as large as the model, and all begin anew when the clients change. The
    server sums the deltas as they arrive, so the errors of compression and noise add up over the
    rounds. It refuses `SparseAdam` and robust rules. It weighs single updates, which rules out
    `CentralDP` and `SecureAggregation`.
    """

    def __init__(self, alpha: float = 0.01, *, server_lr: float = 1.0) -> None:
        super().__init__(DynamicPenalty(alpha=number("alpha", alpha, above=0)), server_lr=server_lr)


@identifier("DynamicPenalty")
class DynamicPenalty(Stage, frozen=True, kw_only=True):
    capabilities = (
        Capability.ANNOUNCES
        | Capability.WRAPS_TRAINING
        | Capability.SENDS
        | Capability.RECEIVES
        | Capability.NEEDS_SUM
    )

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

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        return structs.replace(update, weight=min(update.examples, 1))

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        sums = {n: d + delta[n] * total.weight for n, d in _sums(server).items()}
        server.state["sums"] = sums
        return delta | {name: delta[name] + d / server.population for name, d in sums.items()}


def _sums(side: ClientContext | ServerContext) -> Weights:
    specs = side.layout.having("parameter")
    return side.state["sums"] or {name: spec.widened().zeros() for name, spec in specs.items()}
