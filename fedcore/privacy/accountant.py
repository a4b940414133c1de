"""Epsilon for repeated Gaussian releases on Poisson samples, from Google's `dp-accounting`.

A multiplier here is the noise's deviation over the most that one client can change a release.
Every answer is an upper bound.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

SMALLEST_DELTA = 1e-11
"""Below this, rounding in the Fourier transforms is no longer negligible."""

_FAINT = 0.1
"""With less noise than this, epsilon is in the dozens, and a loss distribution overflows."""
_MOST_POINTS = 20_000


def epsilon_of(multiplier: float, rate: float, releases: int, delta: float) -> float:
    if not releases:
        return 0.0
    if multiplier < 1e-6:
        return math.inf
    unsampled = _unsampled(multiplier, releases, delta)
    if rate == 1 or multiplier < _FAINT:
        return unsampled
    # A composition takes tens of milliseconds, so a long run pays ahead, by under 1% of its rounds.
    stride = 1 << max(releases.bit_length() - 8, 0)
    return min(unsampled, _sampled(multiplier, rate, releases + -releases % stride, delta))


@lru_cache(maxsize=16)
def multiplier_for(epsilon: float, rate: float, releases: int, delta: float) -> float:
    """The least noise, to within 0.1%, with which `releases` stay within `epsilon`."""
    from dp_accounting import get_sigma_gaussian

    def suffices(multiplier: float) -> bool:
        return epsilon_of(multiplier, rate, releases, delta) <= epsilon

    with np.errstate(all="ignore"):
        enough = float(get_sigma_gaussian(epsilon, delta)) * math.sqrt(releases) * (1 + 1e-6)
    while not suffices(enough):
        enough *= 2
    if rate == 1:
        return enough
    while suffices(scant := enough / 2):
        enough = scant
    while enough > scant * 1.001:
        middle = math.sqrt(scant * enough)
        scant, enough = (scant, middle) if suffices(middle) else (middle, enough)
    return enough


def _unsampled(multiplier: float, releases: int, delta: float) -> float:
    """Without sampling, the releases are one Gaussian, whose loss has a closed form."""
    from dp_accounting import get_epsilon_gaussian

    with np.errstate(all="ignore"):
        return float(get_epsilon_gaussian(multiplier / math.sqrt(releases), delta))


@lru_cache(maxsize=512)
def _sampled(multiplier: float, rate: float, releases: int, delta: float) -> float:
    losses = _one_release(multiplier, rate, delta).self_compose(releases)
    return float(losses.get_epsilon_for_delta(delta))


@lru_cache(maxsize=2)
def _one_release(multiplier: float, rate: float, delta: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    # The library's fixed grid is too coarse for a large population and far too fine for a small
    # one. A tenth of the loss's own deviation keeps the error near 0.1% for both.
    spread = min(rate * math.sqrt(math.expm1(multiplier**-2)), 0.2)
    widest = math.log1p(rate * math.expm1((0.5 / multiplier + 9) / multiplier))
    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier,
        sampling_prob=rate,
        value_discretization_interval=max(spread / 10, widest / _MOST_POINTS),
        log_mass_truncation_bound=math.log(delta) - 23,
    )
