"""Maximizing a likelihood by Newton's method, and saying which term is to blame if that fails."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np
from msgspec import Struct

from fedcore.analytics.arrays import Floats
from fedcore.data.wording import counted, listed
from fedcore.errors import InvalidInput

_COLLINEAR = 1e-10
"""The share of a term's variance that the earlier ones leave unexplained."""
_CONVERGED, _FLAT = 1e-16, 1e-7
"""The squared length of a step, in standard errors."""
_LONG_STEP = 0.01
"""For a term of variance 1."""


class NotEstimable(InvalidInput):
    """The rows cannot give what a study asks for. The message names the column to blame."""


class Likelihood(Struct, frozen=True):
    """The log-likelihood at one point, with its gradient and its negated Hessian."""

    value: float
    gradient: Floats
    information: Floats
    overflows: bool = False


class Maximum(Struct, frozen=True):
    point: Floats
    covariance: Floats
    value: float
    iterations: int


async def maximize(
    evaluate: Callable[[Floats], Awaitable[Likelihood]],
    start: Floats,
    terms: Sequence[str | None],
    *,
    outcome: str,
    max_iterations: int,
    within: str = "",
) -> Maximum:
    """The terms have variance 1, and None is the constant. `within` names the model's strata."""
    point, here, before = start, await evaluate(start), np.inf
    _refuse_collinear(here.information, terms, within)
    step = np.zeros_like(start)
    for iteration in range(max_iterations + 1):
        try:
            covariance = np.linalg.inv(here.information).astype(np.float64)
        except np.linalg.LinAlgError:
            raise _separation(step, terms, outcome) from None
        if not 0 <= (length := float(here.gradient @ covariance @ here.gradient)) < np.inf:
            raise _separation(step, terms, outcome)
        step = covariance @ here.gradient
        # Near a maximum the steps shrink quadratically. Where there is none they stay long, while
        # the likelihood flattens.
        stays_long = np.abs(step).max() > _LONG_STEP and length > before / 10
        if here.overflows or (length < _FLAT and stays_long):
            raise _separation(step, terms, outcome)
        if length < _CONVERGED:
            return Maximum(point + step, covariance, here.value, iteration)
        if iteration == max_iterations:
            break
        before, floor = length, here.value - 1e-9 * (1 + abs(here.value))
        for _ in range(40):
            if (there := await evaluate(point + step)).value >= floor:
                break
            step = step / 2
        point, here = point + step, there
    raise NotEstimable(
        f"The fit has not converged after {counted(max_iterations, 'iteration')}: the coefficient "
        f"of {_moving(step, terms)} still moves. Look for extreme values or rare categories there, "
        "or raise max_iterations."
    )


def _moving(step: Floats, terms: Sequence[str | None]) -> str:
    sizes = {term: abs(size) for term, size in zip(terms, step, strict=True) if term is not None}
    largest = max(sizes.values(), default=0)
    return (
        listed(repr(term) for term, size in sizes.items() if size >= largest / 5) or "the constant"
    )


def _separation(step: Floats, terms: Sequence[str | None], outcome: str) -> NotEstimable:
    return NotEstimable(
        f"Separation: by {_moving(step, terms)}, {outcome!r} is predicted perfectly in some rows, "
        "as when a category has no event. The coefficient is then infinite. Merge that category "
        "with another, or leave the column out."
    )


def _refuse_collinear(information: Floats, terms: Sequence[str | None], within: str) -> None:
    largest = np.diag(information).max()
    for place, term in enumerate(terms):
        earlier, own = information[:place, :place], information[:place, place]
        if information[place, place] <= _COLLINEAR * max(largest, 1):
            raise NotEstimable(f"{term!r} does not vary {within or 'in these rows'}. Leave it out.")
        weights = np.linalg.solve(earlier, own)
        if information[place, place] - own @ weights <= _COLLINEAR * information[place, place]:
            others = (t for t, w in zip(terms, weights, strict=False) if t and abs(w) > 1e-4)
            raise NotEstimable(
                f"Collinearity: {term!r} follows from {listed(map(repr, others))}, so their "
                "effects cannot be told apart. Leave one of them out."
            )
