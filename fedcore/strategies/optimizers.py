"""Server optimizers treat the round's mean delta as a step to follow with momentum or Adam.

They touch parameters only. Buffers keep their plain mean: momentum or Adam on a BatchNorm
variance would carry it below zero.
"""

from typing import ClassVar, Literal

import torch

from fedcore.formats import identifier
from fedcore.ports.stage import ServerContext, Stage, Total
from fedcore.settings.checks import number
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights, as_real

Rule = Literal["adam", "yogi", "adagrad"]


@identifier("Momentum")
class ServerMomentum(Stage, frozen=True, kw_only=True):
    momentum: float

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        for name in server.layout.having("parameter"):
            if name not in server.state:
                server.state[name] = torch.zeros_like(delta[name])
            delta[name].copy_(server.state[name].mul_(self.momentum).add_(delta[name]))
        return delta


@identifier("Adaptive")
class AdaptiveServerOptimizer(Stage, frozen=True, kw_only=True):
    """Algorithm 2 of Reddi et al. (2021): m / (sqrt(v) + tau), where v starts at tau squared."""

    rule: Rule
    beta1: float
    beta2: float
    tau: float

    def __post_init__(self) -> None:
        number("beta1", self.beta1, at_least=0, below=1)
        number("beta2", self.beta2, at_least=0, below=1)
        number("tau", self.tau, above=0)

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        for name in server.layout.having("parameter"):
            change = as_real(delta[name])
            if name not in server.state:
                server.state[name] = torch.zeros_like(change), torch.full_like(change, self.tau**2)
            m, v = server.state[name]
            m.lerp_(change, 1 - self.beta1)
            # An infinite v would turn into NaN, and spoil every later round.
            largest = torch.finfo(v.dtype).max
            square = change.square_().clamp_(max=largest)
            if self.rule == "adam":
                v.lerp_(square, 1 - self.beta2)
            elif self.rule == "yogi":
                v.addcmul_(square, (square - v).sign_(), value=1 - self.beta2)
            else:
                v.add_(square)
            torch.div(m, v.clamp_(max=largest).sqrt().add_(self.tau), out=change)
        return delta


@identifier("FedAvgM")
class FedAvgM(Strategy):
    """FedAvg with momentum on the server (Hsu et al., 2019).

    With `d` the round's mean delta, it steps by `v = momentum * v + d`. The default suits short
    runs; for long ones, try `momentum=0.9` and tune `server_lr`.
    """

    def __init__(self, *, momentum: float = 0.5, server_lr: float = 1.0) -> None:
        momentum = number("momentum", momentum, at_least=0, below=1)
        super().__init__(ServerMomentum(momentum=momentum), server_lr=server_lr)


class _DecayingMoments(Strategy):
    _rule: ClassVar[Rule]

    def __init__(
        self, *, server_lr: float = 0.05, beta1: float = 0.5, beta2: float = 0.99, tau: float = 0.01
    ) -> None:
        stage = AdaptiveServerOptimizer(rule=self._rule, beta1=beta1, beta2=beta2, tau=tau)
        super().__init__(stage, server_lr=server_lr)


@identifier("FedAdam")
class FedAdam(_DecayingMoments):
    """Adam on the server, which gives each coordinate its own rate (Reddi et al., 2021).

    This is the paper's Algorithm 2. With `d` the round's mean delta, it steps by
    `m / (sqrt(v) + tau)`, where

    ```text
    m = beta1 * m + (1 - beta1) * d
    v = beta2 * v + (1 - beta2) * d**2
    ```

    There is no bias correction, and `v` starts at `tau**2`. The smaller `tau`, the more the rates
    differ. The defaults suit short runs without tuning. For long ones, try `beta1=0.9` and
    `tau=0.001`, and tune `server_lr`.
    """

    _rule = "adam"


@identifier("FedYogi")
class FedYogi(_DecayingMoments):
    """Yogi on the server: `FedAdam`, but a rate recovers more slowly after large deltas.

    The only difference is `v = v + (1 - beta2) * d**2 * sign(d**2 - v)`.
    """

    _rule = "yogi"


@identifier("FedAdagrad")
class FedAdagrad(Strategy):
    """Adagrad on the server: `FedAdam`, but each coordinate's rate only ever falls.

    The only difference is `v = v + d**2`.
    """

    def __init__(self, *, server_lr: float = 0.2, beta1: float = 0.0, tau: float = 0.05) -> None:
        stage = AdaptiveServerOptimizer(rule="adagrad", beta1=beta1, beta2=0.0, tau=tau)
        super().__init__(stage, server_lr=server_lr)
