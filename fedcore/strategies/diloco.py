"""DiLoCo (Douillard et al., 2023): many local steps, and Nesterov's momentum on the server."""

import torch

from fedcore.formats import identifier
from fedcore.ports.stage import ServerContext, Stage, Total
from fedcore.settings.checks import number
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights


@identifier("DiLoCo")
class DiLoCo(Strategy):
    """Nesterov's momentum on the server, for many local steps a round (Douillard et al., 2023).

    With `d` the round's mean delta and `v = momentum * v + d`, it steps by `d + momentum * v`. That
    is the paper's outer optimizer. The inner one, AdamW in the paper, is your trainer's.
    """

    def __init__(self, *, momentum: float = 0.9, server_lr: float = 0.7) -> None:
        momentum = number("momentum", momentum, at_least=0, below=1)
        super().__init__(Nesterov(momentum=momentum), server_lr=server_lr)


@identifier("Nesterov")
class Nesterov(Stage, frozen=True, kw_only=True):
    momentum: float

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        for name in server.layout.having("parameter"):
            if name not in server.state:
                server.state[name] = torch.zeros_like(delta[name])
            velocity = server.state[name].mul_(self.momentum).add_(delta[name])
            delta[name].add_(velocity, alpha=self.momentum)
        return delta
