"""A run's privacy budget. It is kept in the log alone, where a charge outlives an abandoned round.

The last `PrivacySpent` holds all that was spent. In format 1, its `details` have `format`,
`releases`, `noise_multiplier` and `sampling_rate`, and perhaps `simulated_epsilon`. `ExampleDP`
writes `accounts` (each client's `Account`) and `paid` (this round's turns) in place of the last
three. Under a key, both add the marks `draw` and `release`, which `repeats` explains.
"""

from typing import Any

from msgspec import Struct

from fedcore.errors import NewerFormat
from fedcore.events import PrivacySpent
from fedcore.ports.stage import ServerContext
from fedcore.ports.store import EventStore
from fedcore.privacy.accountant import epsilon_of, multiplier_for

FORMAT = 1


class Exposure(Struct, frozen=True, kw_only=True):
    """How one round exposes a client."""

    rate: float = 1.0
    """The chance that it takes part."""
    sensitivity: float = 1.0
    """How far it can move the release, where the noise's deviation is the noise multiplier."""


class Budget(Struct, frozen=True, kw_only=True):
    epsilon: float | None
    delta: float
    noise_multiplier: float | None
    rounds: int
    exposure: Exposure
    simulated: Exposure | None = None
    """If set, the noise is calibrated, and the run is ended, as if this were the exposure."""

    def settings(self) -> dict[str, Any]:
        """Without the rounds, and so without the calibrated noise: a run may be extended."""
        return {
            "epsilon": self.epsilon,
            "delta": self.delta,
            "noise_multiplier": self.noise_multiplier,
            "sampling_rate": self.exposure.rate,
            "sensitivity": self.exposure.sensitivity,
            "simulated_sampling_rate": self.simulated and self.simulated.rate,
        }

    def multiplier(self, store: EventStore) -> float:
        """A run keeps the noise of its first charge.

        Spreading the little that is left of a budget over an extension's rounds would take so much
        noise that it would ruin the model.
        """
        if (earlier := last_charge(store)) is not None:
            return float(earlier.details["noise_multiplier"])
        if self.noise_multiplier is not None:
            return self.noise_multiplier
        assert self.epsilon is not None
        stated = self.simulated or self.exposure
        return stated.sensitivity * multiplier_for(
            self.epsilon, stated.rate, self.rounds, self.delta
        )

    def stopping(self, round: int, store: EventStore) -> str | None:
        if self.epsilon is None:
            return None
        after = self._epsilon(self.simulated or self.exposure, _releases(store) + 1, store)
        if after <= self.epsilon:
            return None
        return (
            f"the {'simulated ' if self.simulated else ''}privacy budget is spent: "
            f"another round would take epsilon to {after:.4g}, past {self.epsilon:g}"
        )

    def charge(self, server: ServerContext, *, repeat: bool = False, **marks: str) -> None:
        """Pay for a release, durably, before it is made. An exact repeat of one costs nothing."""
        store, earlier = server.store, last_charge(server.store)
        releases = _releases(store) + (not repeat)
        spent = self._epsilon(self.exposure, releases, store)
        spent = max(spent, earlier.epsilon) if earlier else spent
        details: dict[str, Any] = {
            "format": FORMAT,
            "releases": releases,
            "noise_multiplier": self.multiplier(store),
            "sampling_rate": self.exposure.rate,
            **marks,
        }
        if self.simulated:
            details["simulated_epsilon"] = self._epsilon(self.simulated, releases, store)
            server.log("simulated_epsilon", details["simulated_epsilon"])
        server.record(PrivacySpent(spent, self.delta, details))
        server.log("epsilon", spent)

    def _epsilon(self, exposure: Exposure, releases: int, store: EventStore) -> float:
        multiplier = self.multiplier(store) / exposure.sensitivity
        return epsilon_of(multiplier, exposure.rate, releases, self.delta)


def last_charge(store: EventStore) -> PrivacySpent | None:
    last = store.last(PrivacySpent)
    if last is not None and last.details.get("format") != FORMAT:
        raise NewerFormat(
            "This run's last PrivacySpent was not written by this release of fedcore, so its "
            "budget cannot be continued. Upgrade fedcore, and publish no PrivacySpent of your own."
        )
    return last


def _releases(store: EventStore) -> int:
    last = last_charge(store)
    return int(last.details["releases"]) if last else 0
