"""Samplers choose each round's cohort, for `Federation(sampler=...)`.

The choice follows from the seed, the round and the log. Updates count by their examples under every
sampler, so `Weighted` and `ByLoss` favour the clients that they draw more often. To write your own,
see [`Sampler`][fedcore.ports.policy.Sampler].
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.events import MetricRecorded
from fedcore.metrics import Split, check_split
from fedcore.ports.policy import SampleRequest
from fedcore.seeds import numpy_generator
from fedcore.settings.checks import make_plain, number, whole_number

__all__ = ["ByLoss", "Poisson", "Uniform", "Weighted"]


class Uniform(Struct, frozen=True):
    """Draws any `cohort` clients with equal chance. This is the default.

    A draw's cost grows with the cohort, and not with the population.
    """

    reads_store: ClassVar[bool] = False

    def sample(self, draw: SampleRequest) -> list[ClientId]:
        """Draw the round's cohort."""
        return _named(draw, _places(draw, draw.size, _generator(draw)))


class Poisson(Struct, frozen=True):
    """Draws each client independently, with chance `cohort / population`.

    So `cohort` is only the mean size, and a round may be empty. A draw's cost grows with the
    cohort, and not with the population.
    """

    reads_store: ClassVar[bool] = False
    independent: ClassVar[bool] = True

    def sample(self, draw: SampleRequest) -> list[ClientId]:
        """Draw the round's cohort."""
        # The same distribution as a coin for each client, without a million coins.
        generator = _generator(draw)
        count = generator.binomial(len(draw.clients), draw.size / len(draw.clients))
        return _named(draw, _places(draw, count, generator))


class Weighted(Struct, frozen=True):
    """Draws clients one by one without replacement, with chances in proportion to `weights`.

    A draw's cost grows with the population.
    """

    weights: Mapping[ClientId, float]
    """Every client's weight, by name, including those that a host will add later. One of 0 is never
    drawn, even if the cohort is then short."""
    reads_store: ClassVar[bool] = False

    def __post_init__(self) -> None:
        make_plain(self)
        if not isinstance(self.weights, Mapping):
            raise InvalidInput(f"weights must map clients to numbers, not {self.weights!r}.")
        values = [number(f"The weight of {c!r}", w, at_least=0) for c, w in self.weights.items()]
        if not any(values):
            raise InvalidInput("No client has a weight above 0. Give at least one a chance.")

    def sample(self, draw: SampleRequest) -> list[ClientId]:
        """Draw the round's cohort."""
        weights = np.fromiter(map(self._weight, draw.clients), np.float64, len(draw.clients))
        eligible = np.flatnonzero(weights)
        # The largest log weights, after Gumbel noise, are such a draw.
        keys = np.log(weights[eligible]) + _generator(draw).gumbel(size=len(eligible))
        return _named(draw, eligible[np.argsort(-keys)[: draw.size]].tolist())

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        """Refuse a change that adds a client without a weight, or leaves none above 0."""
        if not sum(map(self._weight, clients)):
            raise InvalidInput("No client with a weight above 0 would be left.")

    def _weight(self, client: ClientId) -> float:
        weight = self.weights.get(client, self.weights.get(str(client)))  # A file's keys are text.
        if weight is None:
            raise InvalidInput(f"weights lacks the client {client!r}. Give every client a weight.")
        return weight


class ByLoss(Struct, frozen=True, kw_only=True):
    """Prefers the clients whose recent loss was highest.

    This is Power-of-Choice (Cho et al., 2022), with the losses that clients last reported. Each
    draw reads `window` rounds of the log.
    """

    candidates: float = 2.0
    """It ranks this many times `cohort` random clients."""
    window: int = 20
    """A client that reported no loss in this many rounds goes first, so none is left out for
    ever."""
    metric: str = "loss"
    """The metric to rank by."""
    split: Split = "train"
    """That metric's split."""

    def __post_init__(self) -> None:
        number("candidates", self.candidates, at_least=1)
        whole_number("window", self.window, at_least=1)
        check_split(self.split)

    def sample(self, draw: SampleRequest) -> list[ClientId]:
        """Draw the round's cohort."""
        losses = {
            event.client: event.value
            for round in range(max(draw.round - self.window, 1), draw.round)
            for event in draw.store.events(MetricRecorded, round=round)
            if (event.name, event.split) == (self.metric, self.split)
            and not event.progress
            and math.isfinite(event.value)
        }
        count = math.ceil(min(self.candidates * draw.size, len(draw.clients)))
        places = _places(draw, count, _generator(draw))
        places.sort(key=lambda place: -losses.get(draw.clients[place], math.inf))
        return _named(draw, places[: draw.size])


def _generator(draw: SampleRequest) -> np.random.Generator:
    return numpy_generator(draw.seed, "cohort", draw.round)


def _places(draw: SampleRequest, count: int, generator: np.random.Generator) -> list[int]:
    """Distinct places in random order. NumPy takes a few of a large range without making it."""
    places: list[int] = generator.choice(len(draw.clients), count, replace=False).tolist()
    return places


def _named(draw: SampleRequest, places: list[int]) -> list[ClientId]:
    return [draw.clients[place] for place in sorted(places)]
