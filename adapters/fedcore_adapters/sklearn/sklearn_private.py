"""What rests on scikit-learn's internals. A name that is gone is skipped."""

from typing import Any

import numpy as np

_SOLVER_STATE = (
    *("_optimizer", "_standard_coef", "_standard_intercept"),
    *("_average_coef", "_average_intercept"),
)


def prepare_warm_start(estimator: Any) -> None:
    """An averaging `SGDRegressor` that starts warm expects what its last `fit` left."""
    if getattr(estimator, "average", False):
        vars(estimator).update(
            _standard_coef=estimator.coef_, _standard_intercept=np.atleast_1d(estimator.intercept_)
        )


def forget_solver(estimator: Any) -> None:
    """`partial_fit` would go on with the momentum and the averages of the last `fit`."""
    for name in _SOLVER_STATE:
        vars(estimator).pop(name, None)
