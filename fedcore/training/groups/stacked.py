"""A tensor of which each client of a group has its own copy, and the steps of SGD on it."""

import torch
from msgspec import Struct
from torch import Tensor


class Rates(Struct, frozen=True, kw_only=True):
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal: float = 0.0
    """FedProx's mu."""

    @property
    def moves_without_gradient(self) -> bool:
        return bool(self.momentum or self.weight_decay or self.proximal)


class StackedTensor:
    """`values` has the copies along a new first axis. `who` picks some of them."""

    def __init__(self, start: Tensor, copies: int, rates: Rates) -> None:
        self.start = start
        self.values = start.expand(copies, *start.shape).clone()
        self.rates = rates
        self._velocity = torch.zeros_like(self.values) if rates.momentum else None

    def of(self, who: slice | Tensor) -> Tensor:
        return _picked(self.values, who)

    def step(self, who: slice | Tensor, gradient: Tensor) -> None:
        """As `torch.optim.SGD` does it."""
        rates = self.rates
        if rates.proximal:
            gradient = gradient.add(self.of(who) - self.start, alpha=rates.proximal)
        if rates.weight_decay:
            gradient = gradient.add(self.of(who), alpha=rates.weight_decay)
        if self._velocity is not None:
            gradient = gradient.add(_picked(self._velocity, who), alpha=rates.momentum)
            self._velocity[who] = gradient
        if isinstance(who, slice):
            self.values[who].add_(gradient, alpha=-rates.lr)
        else:
            self.values.index_add_(0, who, gradient, alpha=-rates.lr)

    def grow(self, copies: int) -> None:
        if (missing := copies - len(self.values)) > 0:
            more = self.start.expand(max(missing, len(self.values)), *self.start.shape)
            self.values = torch.cat([self.values, more])
            if self._velocity is not None:
                self._velocity = torch.cat([self._velocity, torch.zeros_like(more)])


def _picked(values: Tensor, who: slice | Tensor) -> Tensor:
    return values[who] if isinstance(who, slice) else values.index_select(0, who)
