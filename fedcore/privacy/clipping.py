"""Bounding what one client can add to a round.

A client adds its update, of norm at most `clip`, and a vote on whether it fitted. Each scaled by
its weight, the two form a vector of norm at most 1, so one Gaussian release covers both:

    (update_weight * norm / clip) ** 2 + (vote_weight * vote) ** 2 <= 1

With a fixed clip, the update has weight 1, and the vote of 0 or 1 rides free in the room that an
unclipped update leaves. Adaptive clipping needs a vote of -1 or 1 that always fits, and pays for it
with more noise on the update (Andrew et al., 2021).
"""

import math

import torch
from msgspec import Struct, structs

from fedcore.errors import InvalidUpdate
from fedcore.formats import identifier
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    ReceiveContext,
    ServerContext,
    Total,
    Update,
)
from fedcore.privacy.gaussian import ClippingStage
from fedcore.settings.checks import make_plain, number
from fedcore.weights import Layout, Specs, TensorSpec, Weights, as_real
from fedcore.weights.devices import in_float64

VOTE = "privacy/unclipped"
REACH = "privacy/reach"
"""In a total: what the update's and the vote's noise multiplier must be multiplied by."""

_FREE_VOTE_WEIGHT = 1 / 3
"""A whole vote fits beside an update of up to 94% of the clip."""


class AdaptiveClipping(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Moves `CentralDP`'s clip towards a quantile of the updates' norms (Andrew et al., 2021).

    Each round multiplies the clip by `exp(-rate * (unclipped - quantile))`, where `unclipped` is a
    private estimate of the share of updates that fitted.
    """

    quantile: float = 0.5
    """The share of updates that should fit unclipped."""
    rate: float = 0.2
    """A round changes the clip by a factor of at most exp(`rate`)."""
    share: float = 0.05
    """The part of each round's privacy that the estimate takes. Epsilon is unchanged, and the noise
    on the update grows by `1 / sqrt(1 - share)`, which is 2.6% by default."""

    def __post_init__(self) -> None:
        make_plain(self)
        number("quantile", self.quantile, above=0, below=1)
        number("rate", self.rate, above=0, at_most=10)
        number("share", self.share, above=0, below=1)


def clip_to(delta: Weights, bound: float) -> float:
    """Scale the tensors in place to one L2 norm of at most `bound`. Returns the norm they had."""
    norm = norm_of(delta)
    if not math.isfinite(norm):
        raise InvalidUpdate("it has non-finite values (NaN or Inf)")
    if norm > bound:
        for tensor in delta.values():
            tensor.mul_(bound / norm)
    return norm


def norm_of(tensors: Weights) -> float:
    # In float64, since a float32 sum over millions of values can be short by a part in a thousand.
    parts = (part for t in tensors.values() for part in as_real(t).reshape(-1).split(1 << 18))
    return math.hypot(*(float(torch.linalg.vector_norm(p)) for p in in_float64(parts)))


@identifier("Clip")
class Clip(ClippingStage, frozen=True, kw_only=True):
    capabilities = (
        Capability.ANNOUNCES | Capability.SENDS | Capability.RECEIVES | Capability.ADDS_EXTRAS
    )

    quantile: float | None = None
    """None keeps the clip fixed."""
    rate: float = 0.0
    share: float = 0.0

    def extras(self, layout: Layout) -> Specs:
        return {VOTE: TensorSpec((), "float64")}

    def announce(self, server: ServerContext) -> Weights:
        return {"clip": _exact(self._bound(server))}

    def send(self, update: Update, visit: ClientContext) -> Update:
        return self._bounded(update, float(visit.announced["clip"]), claim=None)

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        # Again, because lossy decoding can lengthen an update, and a site may be faulty.
        claim = float(update.extras[VOTE])
        return self._bounded(update, float(receipt.announced["clip"]), claim)

    def combine(self, total: Total, server: ServerContext) -> Total:
        update_weight, vote_weight = self._weights
        reach = [self._bound(server) / update_weight, 1 / vote_weight]
        extras = {VOTE: total.extras[VOTE], REACH: _exact(reach)}
        return structs.replace(total, extras=extras)

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        """By now the votes are noised, so all that follows from them is private too."""
        bound, unclipped = self._bound(server), float(total.extras[VOTE]) / total.weight
        if self.quantile is not None:
            unclipped = (1 + unclipped) / 2
            excess = _within(unclipped - self.quantile, 1)
            server.state["clip"] = min(max(bound * math.exp(-self.rate * excess), 1e-12), 1e12)
        server.log("clip", bound)
        server.log("clipped_fraction", min(max(1 - unclipped, 0), 1))
        return super().step(delta, total, server)

    def _bounded(self, update: Update, bound: float, claim: float | None) -> Update:
        fullness = clip_to(update.delta, bound) / bound
        if claim is None:
            claim = 1 if fullness <= 1 else 0 if self.quantile is None else -1
        update_weight, vote_weight = self._weights
        room = math.sqrt(1 - (update_weight * min(fullness, 1)) ** 2) / vote_weight
        vote = _exact(_within(claim, min(room, 1)))
        return structs.replace(
            update, weight=min(update.examples, 1), counters={}, extras=update.extras | {VOTE: vote}
        )

    def _bound(self, server: ServerContext) -> float:
        return float(server.state.get("clip", self.clip))

    @property
    def _weights(self) -> tuple[float, float]:
        if self.quantile is None:
            return 1, _FREE_VOTE_WEIGHT
        return math.sqrt(1 - self.share), math.sqrt(self.share)


def _within(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


def _exact(value: float | list[float]) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)
