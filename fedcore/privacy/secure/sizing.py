"""How many neighbours a cohort needs, so that dropouts seldom abort a round."""

import math

TOLERATED = 1e-3
"""The share of rounds that may abort."""


def abort_chance(cohort: int, neighbours: int, threshold: int, dropout: float) -> float:
    """An upper bound, if each client drops out independently with chance `dropout`.

    A round aborts if one group keeps fewer than `threshold`, or if the circle breaks twice. Groups
    that lie side by side mostly fail together, so this counts where a run of failures begins.
    """
    if neighbours + 1 >= cohort:
        return _fewer_stay(threshold, cohort, dropout)
    begins = _exactly_stay(threshold - 1, neighbours, dropout) * dropout * (1 - dropout)
    breaks = cohort * (1 - dropout) * dropout ** (neighbours // 2)
    all_fail = _fewer_stay(threshold, neighbours + 1, dropout)
    return min(cohort * begins + all_fail + breaks**2 / 2, 1)


def _fewer_stay(than: int, among: int, dropout: float) -> float:
    return sum(_exactly_stay(count, among, dropout) for count in range(than))


def _exactly_stay(count: int, among: int, dropout: float) -> float:
    if count > among:
        return 0.0
    ways = math.lgamma(among + 1) - math.lgamma(count + 1) - math.lgamma(among - count + 1)
    return math.exp(ways + count * math.log1p(-dropout) + (among - count) * math.log(dropout))
