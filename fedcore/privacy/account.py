"""What one client has released under a local mechanism, and whether it can afford more."""

from collections import Counter
from typing import Self

from msgspec import Struct

from fedcore.privacy.accountant import Releases, epsilon_of_all

_NEGLIGIBLE = 0.01
"""The share of a budget that counts as too little to spread over further turns."""


class Account(Struct, frozen=True):
    charges: tuple[Releases, ...] = ()
    """One for each noise and rate."""
    last: Releases | None = None

    def plus(self, turn: Releases) -> Self:
        counts = Counter[tuple[float, float]]()
        for each in (*self.charges, turn):
            counts[each.multiplier, each.rate] += each.count
        return type(self)(tuple(Releases(*kind, n) for kind, n in counts.items() if n), turn)

    def epsilon(self, delta: float) -> float:
        return epsilon_of_all(self.charges, delta)

    def affords(self, turn: Releases, epsilon: float | None, delta: float) -> bool:
        """Whether one more turn stays within the budget.

        A budget that is all but spent buys no turn with more noise than the last: enough noise to
        fit would only ruin the model.
        """
        if epsilon is None:
            return True
        louder = self.last is not None and turn.multiplier > self.last.multiplier
        if louder and self.epsilon(delta) > (1 - _NEGLIGIBLE) * epsilon:
            return False
        return self.plus(turn).epsilon(delta) <= epsilon
