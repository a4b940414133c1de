"""Epsilon for repeated Gaussian releases on Poisson samples, from Google's `dp-accounting`.

A multiplier here is the noise's deviation over the most that one client, or one row, can change a
release. Every answer is an upper bound.
"""

import math
import sys
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from msgspec import Struct

SMALLEST_DELTA = 1e-11
"""Below this, rounding in the Fourier transforms is no longer negligible."""

_FAINT = 0.1
"""With less noise than this, epsilon is in the dozens, and a loss distribution overflows."""
_MOST_POINTS = 20_000
_MOST_COMPOSED = 1_000_000
"""A loss distribution's cost grows with the releases. Past so many, sampling earns nothing."""


class Releases(Struct, frozen=True):
    """Some releases with one noise and one sampling rate."""

    multiplier: float
    rate: float
    count: int


def epsilon_of(multiplier: float, rate: float, releases: int, delta: float) -> float:
    if not releases:
        return 0.0
    if multiplier < 1e-6:
        return math.inf
    unsampled = _unsampled(multiplier, releases, delta)
    if rate == 1 or multiplier < _FAINT or releases > _MOST_COMPOSED:
        return unsampled
    # A composition takes tens of milliseconds, so a long run pays ahead, by under 1% of its rounds.
    stride = 1 << max(releases.bit_length() - 8, 0)
    return min(unsampled, _sampled(multiplier, rate, releases + -releases % stride, delta))


@lru_cache(maxsize=1024)
def epsilon_of_all(kinds: tuple[Releases, ...], delta: float) -> float:
    if len(kinds) < 2:
        return sum((epsilon_of(k.multiplier, k.rate, k.count, delta) for k in kinds), 0.0)
    if (least := min(kind.multiplier for kind in kinds)) < 1e-6:
        return math.inf
    unsampled = _unsampled(sum(k.count / k.multiplier**2 for k in kinds) ** -0.5, 1, delta)
    many = sum(kind.count for kind in kinds) > _MOST_COMPOSED
    if least < _FAINT or many or all(kind.rate == 1 for kind in kinds):
        return unsampled
    finest = min(_interval(kind.multiplier, kind.rate) for kind in kinds)
    interval = max(finest, *(_widest(kind.multiplier, kind.rate) / _MOST_POINTS for kind in kinds))
    parts = (
        _one_release(k.multiplier, k.rate, delta, interval).self_compose(k.count) for k in kinds
    )
    losses = reduce(lambda first, second: first.compose(second), parts)
    return min(unsampled, float(losses.get_epsilon_for_delta(delta)))


@lru_cache(maxsize=1024)
def multiplier_for(epsilon: float, rate: float, releases: int, delta: float) -> float:
    """The least noise, to within 0.1%, with which `releases` stay within `epsilon`."""
    import dp_accounting as dp

    with np.errstate(all="ignore"):
        enough = float(dp.get_sigma_gaussian(epsilon, delta)) * math.sqrt(releases) * (1 + 1e-6)
    if rate == 1 and epsilon_of(enough, rate, releases, delta) <= epsilon:
        return enough
    # The search is over the logarithm, so that its tolerance is relative. It asks `epsilon_of`,
    # since that is what enforces the budget.
    search = dp.calibrate_dp_mechanism(
        lambda: _Accountant(dp.NoOpDpEvent(), rate, releases),
        lambda logarithm: dp.GaussianDpEvent(enough * math.exp(-logarithm)),
        epsilon,
        delta,
        dp.LowerEndpointAndGuess(-1, 0),
        tol=1e-3,
    )
    return enough * math.exp(-search)


@dataclass
class _Accountant:
    """`epsilon_of`, as the library's calibration calls it."""

    ledger: Any
    rate: float
    releases: int

    def compose(self, event: Any) -> "_Accountant":
        return replace(self, ledger=event)

    def get_epsilon(self, delta: float) -> float:
        spent = epsilon_of(self.ledger.noise_multiplier, self.rate, self.releases, delta)
        return min(spent, sys.float_info.max)


def _unsampled(multiplier: float, releases: int, delta: float) -> float:
    """Without sampling, the releases are one Gaussian, whose loss has a closed form."""
    from dp_accounting import get_epsilon_gaussian

    with np.errstate(all="ignore"):
        return float(get_epsilon_gaussian(multiplier / math.sqrt(releases), delta))


@lru_cache(maxsize=512)
def _sampled(multiplier: float, rate: float, releases: int, delta: float) -> float:
    losses = _one_release(multiplier, rate, delta, _interval(multiplier, rate))
    if releases >= 1 << 16:  # Of a short distribution, the library would compute size ** releases.
        losses, releases = losses.self_compose(16, tail_mass_truncation=0), releases // 16
    return float(losses.self_compose(releases).get_epsilon_for_delta(delta))


def _interval(multiplier: float, rate: float) -> float:
    # The library's fixed grid is too coarse for a large population and far too fine for a small
    # one. A tenth of the loss's own deviation keeps the error near 0.1% for both.
    spread = min(rate * math.sqrt(math.expm1(multiplier**-2)), 0.2)
    return max(spread / 10, _widest(multiplier, rate) / _MOST_POINTS)


def _widest(multiplier: float, rate: float) -> float:
    return math.log1p(rate * math.expm1((0.5 / multiplier + 9) / multiplier))


@lru_cache(maxsize=32)
def _one_release(multiplier: float, rate: float, delta: float, interval: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier,
        sampling_prob=rate,
        value_discretization_interval=interval,
        log_mass_truncation_bound=math.log(delta) - 23,
    )
