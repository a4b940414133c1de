"""One client's `fit`, from the global weights and with the federation's classes."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import HuberRegressor, LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import has_fit_parameter

from fedcore.errors import InvalidInput
from fedcore.work import notice
from fedcore_adapters.sklearn.rows import LabelledRows
from fedcore_adapters.sklearn.sklearn_private import prepare_warm_start
from fedcore_adapters.sklearn.template import Array, few_iterations, is_mlp

_NEGLIGIBLE = 1e-12
"""A row's weight. At exactly 0, liblinear drops the row, and with it the class."""


def starts_warm(estimator: Any) -> bool:
    """Whether its `fit` can go on from given weights."""
    settings = estimator.get_params(deep=False)
    return "warm_start" in settings and settings.get("solver") != "liblinear"


def fit(estimator: Any, rows: LabelledRows) -> None:
    if starts_warm(estimator):
        prepare_warm_start(estimator.set_params(warm_start=True))
    if isinstance(estimator, HuberRegressor):  # Its warm start reads it. This is its cold one's.
        estimator.scale_ = 1.0
    if not (lacking := lacking_classes(estimator, rows)).any():
        _fit(estimator, rows)
    elif is_mlp(estimator):
        # A warm start compares the labels with `classes_`, but encodes them as its first fit did.
        classes, estimator.classes_ = estimator.classes_, estimator.classes_[~lacking]
        _fit(estimator, rows)
        estimator.classes_ = classes
    elif hasattr(estimator, "partial_fit"):
        _fit(estimator, _with_classes(estimator, rows, estimator.classes_[lacking]))
    elif len(lacking) == 2:
        notice(
            "one-class",
            f"A client has only one of the two classes, from which {type(estimator).__name__} can "
            "learn nothing. SGDClassifier(loss='log_loss') with a small max_iter can.",
        )
    else:
        _fit_present(estimator, rows, lacking)


def lacking_classes(estimator: Any, rows: LabelledRows) -> Array:
    """For each class, whether the rows lack it. A label that the model lacks is an error."""
    if not is_classifier(estimator) or rows.y.ndim > 1:
        return np.zeros(0, bool)
    known, present = estimator.classes_.tolist(), set(rows.y.tolist())
    for label in present.difference(known):
        raise InvalidInput(
            f"The data has the label {label!r}, which is not among the model's classes, "
            f"{known[:20]}. Name them all in SklearnTask(classes=...)."
        )
    return np.array([label not in present for label in known])


def _fit(estimator: Any, rows: LabelledRows) -> None:
    if rows.weight is not None and not has_fit_parameter(estimator, "sample_weight"):
        raise InvalidInput(
            f"{type(estimator).__name__} takes no sample weights, which a client needs if it has "
            "weights or lacks a class. Use SGDClassifier or SGDRegressor."
        )
    with few_iterations():
        estimator.fit(rows.x, rows.y, **rows.weighting)


def _fit_present(estimator: Any, rows: LabelledRows, lacking: Array) -> None:
    """A solver pushes a class that it never sees towards minus infinity, which would outweigh all
    that the other clients know of it. So such a class keeps its weights."""
    names = ["coef_", *["intercept_"] * estimator.fit_intercept]
    start = [getattr(estimator, name).copy() for name in names]
    _fit(estimator, _with_classes(estimator, rows, estimator.classes_[lacking]))
    for name, before in zip(names, start, strict=True):
        after = getattr(estimator, name)
        if isinstance(estimator, LogisticRegression):  # In a softmax, lifting the others sinks it.
            after -= (after - before)[~lacking].mean(0)
        after[lacking] = before[lacking]


def _with_classes(estimator: Any, rows: LabelledRows, lacking: Any) -> LabelledRows:
    """A linear model takes its classes from the labels. So it gets the first row again under each
    label that is lacking, at a negligible weight."""
    weight, settings = np.ones(len(rows.y)) if rows.weight is None else rows.weight, vars(estimator)
    if settings.get("class_weight") == "balanced":  # That would give those rows a full weight.
        weight = weight * compute_sample_weight("balanced", rows.y)
        estimator.set_params(class_weight=None)
    # A stratified split needs two rows of each class.
    labels = np.repeat(lacking, 2 if settings.get("early_stopping") else 1)
    return LabelledRows(
        rows.x[np.r_[: len(rows.y), [0] * len(labels)]],
        np.concatenate([rows.y, labels]),
        np.concatenate([weight, np.full(len(labels), _NEGLIGIBLE)]),
    )
