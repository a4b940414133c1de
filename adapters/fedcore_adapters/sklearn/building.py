"""From the user's estimator to the model of round 0."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_is_fitted

from fedcore.clients import ClientData
from fedcore.errors import InvalidInput
from fedcore.settings import whole_number
from fedcore_adapters.sklearn.model import EstimatorModel
from fedcore_adapters.sklearn.rows import LabelledRows, as_numbers, column_names, labelled_rows
from fedcore_adapters.sklearn.template import (
    ProblemShape,
    is_fitted,
    is_mlp,
    untrained,
    without_history,
)


def model_of(
    model: Any,
    clients: Mapping[Any, ClientData],
    classes: Sequence[Any] | None,
    features: int | Sequence[str] | None,
    seed: int,
) -> EstimatorModel:
    pipeline, estimator = _parts(model)
    classifies = is_classifier(estimator)
    if classes is not None and not classifies:
        raise InvalidInput(f"{type(estimator).__name__} has no classes. Remove classes=.")
    if is_fitted(estimator):
        template = without_history(estimator)
        if classes is not None and not np.array_equal(np.unique(classes), template.classes_):
            raise InvalidInput(
                f"The estimator is fitted on the classes {template.classes_.tolist()[:20]}, which "
                "classes= cannot change. Pass one that is not fitted: sklearn.clone(estimator)."
            )
        return EstimatorModel(template, pipeline, _fitted_columns(pipeline, template, features))
    held = list(_splits(clients, classifies))
    if not held and (features is None or (classifies and classes is None)):
        raise InvalidInput(
            "SklearnTask cannot see all clients' data from here, so it cannot shape the model. "
            f"Pass SklearnTask({'classes=[...], ' * classifies}features=...), with the columns' "
            "names or their number, or a fitted estimator; at real sites, the same everywhere."
        )
    names, inner, facts = _inputs(held[0].x if held else None, pipeline, features)
    outputs = held[0].y.shape[1:] if held else ()
    labels = _classes(held, classes) if classifies else None
    template = untrained(estimator, ProblemShape(classes=labels, outputs=outputs, **facts), seed)
    if inner is not None:
        template.feature_names_in_ = np.array(inner, object)
    return EstimatorModel(template, pipeline, names)


def _parts(model: Any) -> tuple[Pipeline | None, Any]:
    """The pipeline, with nothing as its last step, and the estimator."""
    estimator = model[-1] if isinstance(model, Pipeline) else model
    linear = isinstance(estimator, LinearSVC | LinearSVR) or any(
        kind.__module__.startswith("sklearn.linear_model") for kind in type(estimator).__mro__
    )
    title, ordinary = type(estimator).__name__, isinstance(estimator, BaseEstimator)
    predicts = ordinary and (is_classifier(estimator) or is_regressor(estimator))
    if not predicts or not (linear or is_mlp(estimator)) or hasattr(estimator, "estimator"):
        raise InvalidInput(
            f"SklearnTask averages the weights of linear models and MLPs, and a {title} is neither."
            " Use one of those; for trees, see fedcore.analytics.BoostedTrees."
        )
    if hasattr(estimator, "cv"):
        raise InvalidInput(
            f"{title} would choose another penalty at each client. Federate "
            f"{title.removesuffix('CV')}, and compare penalties across runs."
        )
    if not isinstance(model, Pipeline) or len(model) == 1:
        return None, estimator
    for name, step in model.steps[:-1]:
        try:
            if step not in (None, "passthrough"):
                check_is_fitted(step)
        except NotFittedError:
            raise InvalidInput(
                f"The pipeline's step {name!r} is not fitted, and each client would fit it "
                "differently. Fit it first, on rows that all may see: pipeline[:-1].fit(X)."
            ) from None
    pipeline = copy.deepcopy(model)
    pipeline.steps[-1] = (model.steps[-1][0], None)
    return pipeline, estimator


def _fitted_columns(
    pipeline: Pipeline | None, template: Any, features: int | Sequence[str] | None
) -> list[str] | None:
    """The names of the columns that a fitted model takes, if it or `features` has them."""
    count = template.n_features_in_
    own = list(getattr(pipeline or template, "feature_names_in_", ()))
    if features is None:
        return own or None
    names, _, facts = _inputs(None, pipeline, features)
    if facts["features"] != count or (own and names and set(own) != set(names)):
        raise InvalidInput(
            f"The estimator is fitted on {count} features{f', {own[:20]}' if own else ''}, which "
            "features= cannot change. Remove features=."
        )
    return own or names


def _splits(clients: Mapping[Any, ClientData], classifies: bool) -> Iterator[LabelledRows]:
    for name in sorted(clients):
        for data in (clients[name].train, clients[name].val, clients[name].test):
            if data is not None and len((rows := labelled_rows(data, classifies=classifies)).y):
                yield rows


def _inputs(
    x: Any, pipeline: Pipeline | None, features: int | Sequence[str] | None
) -> tuple[list[str] | None, list[str] | None, dict[str, Any]]:
    """The names of the data's columns and of the estimator's, and the rest of a `ProblemShape`."""
    names, facts = column_names(x), {}
    if isinstance(features, Integral | str | float):
        facts["features"] = whole_number("features", features, at_least=1)
    elif features is not None:
        facts["features"] = len(names := list(features))  # type: ignore[arg-type]
    inner = names
    if pipeline is not None:
        given = getattr(pipeline, "feature_names_in_", None)
        names, inner = None if given is None else list(given), None
        taken = getattr(pipeline, "n_features_in_", None)
        if features is not None and facts["features"] == taken:
            with suppress(AttributeError):  # Not every step says what it gives.
                facts["features"] = len(pipeline[:-1].get_feature_names_out())
        if x is not None:
            inner = column_names(x := pipeline[:-1].transform(x[:1] if names is None else x[names]))
    if features is None:
        x = as_numbers(x, [np.float64, np.float32])
        facts = {"features": x.shape[1], "dtype": x.dtype, "sparse": scipy.sparse.issparse(x)}
    return names, inner, facts


def _classes(held: list[LabelledRows], classes: Sequence[Any] | None) -> Any:
    try:
        found = unique_labels(*([list(classes)] if classes is not None else [r.y for r in held]))
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"The labels cannot be classes: {str(error)[:300]} Give all clients labels of one "
            "type, with none missing; for numbers to predict, use a regressor."
        ) from None
    if len(found) < 2:
        raise InvalidInput(f"There is only the class {found.tolist()}. Name all in classes=.")
    return found
