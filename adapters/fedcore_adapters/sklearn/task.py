"""`SklearnTask`: a turn is the estimator's own `fit`, from the global weights."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from sklearn.metrics import get_scorer, get_scorer_names, log_loss
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]
from torch import nn

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidTask
from fedcore.metrics import Split
from fedcore.ports.model import Binding
from fedcore.results import TestResult, TrainResult
from fedcore.settings import did_you_mean
from fedcore.work import notice
from fedcore_adapters.sklearn import fitting
from fedcore_adapters.sklearn.building import model_of
from fedcore_adapters.sklearn.model import EstimatorModel
from fedcore_adapters.sklearn.rows import LabelledRows, labelled_rows

_STRUCTURAL = ("hidden_layer_sizes", "activation", "fit_intercept", "loss", "warm_start")


class SklearnTask:
    """A task that trains a linear model or an MLP of scikit-learn, alone or at the end of a
    `Pipeline`.

    A turn is the estimator's own `fit`, started warm from the global weights, so `max_iter` is a
    turn's length. The solver's state, such as Adam's moments or the step count of a falling
    learning rate, starts afresh in each round. The federation's `config` sets the estimator's
    parameters.

    A fitted estimator starts the run with its weights. Otherwise a linear model starts at zero, and
    an MLP as its `random_state`, or else the federation's `seed`, initializes it. The result is an
    estimator too, without the attributes of a single `fit`, such as `sigma_`. Elsewhere its tensors
    are called `coef` and `intercept`, or `layers.0.coef` and so on.

    | Estimator | Is federated |
    | --- | --- |
    | `LogisticRegression`, `SGDClassifier`, `SGDRegressor`, `Perceptron` | Round by round |
    | `Lasso`, `ElasticNet`, `HuberRegressor` | Round by round |
    | `PoissonRegressor`, `GammaRegressor`, `TweedieRegressor` | Round by round |
    | `MLPClassifier`, `MLPRegressor` | Round by round |
    | `LinearRegression`, `Ridge`, `LinearSVC`, `solver="liblinear"` | Without a warm start |
    | A `Pipeline` that ends in one of these | If its earlier steps are fitted. They stay fixed |
    | Trees, kernel methods, `...CV` | Not at all |

    Without a warm start, the result is a mean of the clients' own fits, which is not the fit of
    their pooled rows, and a second round gives a warning.

    **Data.** A split is `(X, y)` or `(X, y, sample_weight)` in arrays, tables or sparse matrices,
    or a torch data set. Tables' columns are matched by name. A client weighs as much as its rows.

    If a client lacks a class, `SGDClassifier`, `Perceptron` and `MLPClassifier` train as
    `partial_fit(classes=...)` does. Any other classifier leaves that class's weights alone, since
    its solver would push them down without bound. With one of only two classes it learns nothing,
    and the run warns.

    **Metrics.** A classifier reports its `accuracy`, and its log loss as `loss` if it gives
    probabilities. A regressor's `loss` is the mean squared error.

    Args:
        classes: All labels. By default they are read from the clients' data, which must then be in
            a dict or a list. No privacy mechanism hides which classes there are.
        features: The columns' names, or their number. The default is read from the data too. A site
            or a resumed run with other classes, columns or fitted steps is refused, with an error
            about "frozen tensors".
        scoring: Names of scikit-learn's scorers, for tests to report.
    """

    framework = "pytorch"
    tests = True

    def __init__(
        self,
        *,
        classes: Sequence[Any] | None = None,
        features: int | Sequence[str] | None = None,
        scoring: str | Sequence[str] = (),
    ) -> None:
        self._classes, self._features = classes, features
        self._scoring = [scoring] if isinstance(scoring, str) else list(scoring)
        for name in set(self._scoring).difference(known := get_scorer_names()):
            raise InvalidInput(f"scikit-learn has no scorer {name!r}.{did_you_mean(name, known)}")

    def bind(self, model: Any, clients: Mapping[Any, ClientData] | None, seed: int) -> Binding:
        """Wrap the estimator in a module that holds its weights, shaped by the classes and
        features.
        """
        if not isinstance(model, EstimatorModel):
            held = clients if isinstance(clients, dict) else {}
            model = model_of(model, held, self._classes, self._features, seed)
        return Binding(self, model, clients)

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidTask` unless `config` holds only parameters that may change between
        rounds.
        """
        template = cast(EstimatorModel, model).template
        known, title = template.get_params(deep=False), type(template).__name__
        for key in config:
            if key not in known:
                raise InvalidTask(
                    f"config has the key {key!r}, but {title} has no such parameter."
                    + did_you_mean(key, known)
                )
            if key in _STRUCTURAL:
                raise InvalidTask(f"config cannot change {key!r}. Set it on the {title} itself.")

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        """Fit the estimator on one client's data, from the global weights."""
        holder = cast(EstimatorModel, model)
        estimator = holder.estimator().set_params(**copy.deepcopy(config))
        if context.round > 1 and not fitting.starts_warm(estimator):
            notice(
                "no-warm-start",
                f"{type(estimator).__name__} fits from scratch, so each round is only a mean "
                "of the clients' own fits. Pass rounds=1, or use an estimator that goes on from "
                "given weights, such as SGDRegressor or LogisticRegression with its usual solver.",
            )
        with _torchs_threads():
            if (rows := _prepared(holder, data.train)) is None:
                return TrainResult(examples=0)
            fitting.fit(estimator, rows)
            holder.hold(estimator)
            return TrainResult(metrics=_measured(holder, estimator, rows), examples=len(rows.y))

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        """Return the estimator's metrics on one split of a client's data."""
        holder = cast(EstimatorModel, model)
        estimator = holder.estimator()
        with _torchs_threads():
            if (rows := _prepared(holder, getattr(data, split))) is None:
                return TestResult(examples=0)
            fitting.lacking_classes(estimator, rows)
            metrics = _measured(holder, estimator, rows)
            for name in self._scoring:
                metrics[name] = get_scorer(name)(estimator, rows.x, rows.y, **rows.weighting)
        return TestResult(metrics=metrics, examples=len(rows.y))


def _prepared(holder: EstimatorModel, data: Any) -> LabelledRows | None:
    rows = labelled_rows(data, classifies=holder.classifies)
    return LabelledRows(holder.inputs(rows.x), rows.y, rows.weight) if len(rows.y) else None


def _measured(holder: EstimatorModel, estimator: Any, rows: LabelledRows) -> dict[str, float]:
    """Means over rows, so that the clients' merged value is that of their pooled rows."""
    if not holder.classifies:
        squares = (estimator.predict(rows.x).reshape(rows.y.shape) - rows.y) ** 2
        return {"loss": float(np.average(squares, axis=0, weights=rows.weight).mean())}
    found = {"accuracy": estimator.score(rows.x, rows.y, sample_weight=rows.weight)}
    if hasattr(estimator, "predict_proba") and rows.y.ndim == 1:
        chances = estimator.predict_proba(rows.x)
        if np.isfinite(chances).all():
            labels = estimator.classes_
            found["loss"] = log_loss(rows.y, chances, labels=labels, sample_weight=rows.weight)
    return found


@contextmanager
def _torchs_threads() -> Iterator[None]:
    """BLAS rounds by its thread count, which in the host is not the federation's `threads`."""
    with _thread_pools().limit(limits=torch.get_num_threads(), user_api="blas"):
        yield


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()
