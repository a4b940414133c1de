"""An estimator that is ready to predict, and has seen no client's rows."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from msgspec import Struct
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

from fedcore_adapters.sklearn.sklearn_private import forget_solver

Array = np.ndarray[Any, Any]

_DESCRIBING = {
    *("coef_", "intercept_", "coefs_", "intercepts_", "classes_"),
    *("n_features_in_", "feature_names_in_", "n_layers_", "n_outputs_", "out_activation_"),
}
"""The fitted attributes that describe the model. The others describe one call of `fit`."""


class ProblemShape(Struct, frozen=True, kw_only=True):
    features: int
    dtype: Any = np.float64
    sparse: bool = False
    classes: Array | None = None
    outputs: tuple[int, ...] = ()
    """The shape of one row's target."""


def is_mlp(estimator: Any) -> bool:
    return isinstance(estimator, MLPClassifier | MLPRegressor)


def is_fitted(estimator: Any) -> bool:
    return hasattr(estimator, "coefs_" if is_mlp(estimator) else "coef_")


@contextmanager
def few_iterations() -> Iterator[None]:
    """A turn is not meant to converge."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def untrained(estimator: Any, shape: ProblemShape, seed: int) -> Any:
    """A linear model of zeros, or an MLP as its `random_state`, or else `seed`, starts it.

    Only `fit` sets up all that `predict` needs, so it is called on made-up rows.
    """
    made, own = clone(estimator), copy.deepcopy(estimator.get_params(deep=False))
    brief: dict[str, Any] = {"max_iter": 1, "verbose": 0, "class_weight": None}
    if own.get("random_state") is None:
        brief["random_state"] = seed % 2**32
    if is_mlp(made):  # The step is too small to change any weight.
        brief |= {"solver": "sgd", "learning_rate_init": 1e-300, "batch_size": "auto"}
    brief = {k: v for k, v in (brief | {"early_stopping": False}).items() if k in own}
    with warnings.catch_warnings(action="ignore"):
        made.set_params(**brief).fit(*_made_up(shape))
    made.set_params(**{key: own[key] for key in brief})
    if not is_mlp(made):
        made.coef_, made.intercept_ = np.zeros_like(made.coef_), made.intercept_ * 0 + 0
    return without_history(made)


def without_history(estimator: Any) -> Any:
    """A copy that has the model, and nothing of how a `fit` arrived at it."""
    bare = copy.copy(estimator)
    for name in vars(estimator).keys() - _DESCRIBING:
        if name.endswith("_") and not name.startswith("_"):
            delattr(bare, name)
    forget_solver(bare)
    if is_mlp(bare):  # A warm start reads these, and would stop early by an old best loss.
        bare.n_iter_ = bare.t_ = 0
        bare.loss_curve_, bare.validation_scores_ = [], []
        bare.best_loss_, bare.best_validation_score_ = np.inf, -np.inf
    return copy.deepcopy(bare)


def _made_up(shape: ProblemShape) -> tuple[Any, Array]:
    generator = np.random.default_rng(0)
    count = max(20, 2 * len(() if shape.classes is None else shape.classes))
    if shape.sparse:
        x = scipy.sparse.eye(count, shape.features, dtype=shape.dtype, format="csr")
    else:
        x = generator.random((count, shape.features)).astype(shape.dtype)
    if shape.classes is None:
        return x, 1 + generator.random((count, *shape.outputs)).astype(shape.dtype)
    if shape.outputs:
        return x, np.indices((count, *shape.outputs)).sum(0) % 2
    return x, np.resize(shape.classes, count)
