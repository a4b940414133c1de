"""An estimator as the engine holds it."""

import copy
import hashlib
import json
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline
from torch import nn

from fedcore.errors import InvalidInput
from fedcore.ports.model import ModelHolder
from fedcore_adapters.sklearn.rows import as_numbers, in_order
from fedcore_adapters.sklearn.template import Array, is_fitted, is_mlp


class EstimatorModel(ModelHolder):
    """Its parameters are `coef` and `intercept`, or for an MLP `layers.0.coef` and so on."""

    def __init__(self, template: Any, pipeline: Pipeline | None, names: list[str] | None) -> None:
        """`template` is fitted, `pipeline` ends in it, and `names` are those of the columns."""
        super().__init__()
        self.template, self.pipeline, self.names = template, pipeline, names
        self.classifies = bool(is_classifier(template))
        self.layers = nn.ModuleList(nn.Module() for _ in getattr(template, "coefs_", ()))
        for layer, arrays in zip(self._owners(), _arrays(template), strict=True):
            for name, array in zip(("coef", "intercept"), arrays, strict=True):
                layer.register_parameter(name, nn.Parameter(torch.from_numpy(array)))
        # Frozen tensors are compared between sites, and between the starts of a run.
        classes = np.asarray(getattr(template, "classes_", ())).tolist()
        meaning = json.dumps([classes, names, _fitted_values(pipeline)], default=str)
        digest = torch.tensor([*hashlib.sha256(meaning.encode()).digest()], dtype=torch.uint8)
        self.meaning = nn.Parameter(digest, requires_grad=False)

    def estimator(self) -> Any:
        """A copy with this module's numbers. It takes arrays from `inputs`."""
        made = copy.deepcopy(self.template)
        coefs, intercepts = (
            [layer.get_parameter(name).numpy(force=True).copy() for layer in self._owners()]
            for name in ("coef", "intercept")
        )
        if is_mlp(made):
            made.coefs_, made.intercepts_ = coefs, intercepts
        else:
            made.coef_, made.intercept_ = coefs[0], intercepts[0][()]
        vars(made).pop("feature_names_in_", None)
        return made

    def inputs(self, x: Any) -> Any:
        """A client's rows as the estimator takes them: preprocessed, and in its precision."""
        x = in_order(x, self.names)
        x = x if self.pipeline is None else self.pipeline[:-1].transform(x)
        x = as_numbers(x, self._owners()[0].get_parameter("coef").numpy(force=True).dtype)
        if x.shape[1] != (features := self.template.n_features_in_):
            raise InvalidInput(
                f"The data has {x.shape[1]} features, but the model has {features}. "
                "Give all clients the same columns."
            )
        return x

    def held(self) -> Any:
        made = self.estimator()
        if hasattr(self.template, "feature_names_in_"):
            made.feature_names_in_ = self.template.feature_names_in_.copy()
        if self.pipeline is None:
            return made
        pipeline = copy.deepcopy(self.pipeline)
        pipeline.steps[-1] = (pipeline.steps[-1][0], made)
        return pipeline

    def hold(self, model: Any) -> None:
        last = model[-1] if isinstance(model, Pipeline) else model
        own, given = _arrays(self.template), _arrays(last) if is_fitted(last) else []
        shapes = [[array.shape for pair in each for array in pair] for each in (own, given)]
        classes = [np.asarray(getattr(x, "classes_", ())).tolist() for x in (self.template, last)]
        if shapes[0] != shapes[1] or classes[0] != classes[1]:
            raise InvalidInput(
                f"The {type(last).__name__} has weights of the shapes {shapes[1]} and the classes "
                f"{classes[1][:20]}, but the federation's has {shapes[0]} and {classes[0][:20]}. "
                "Fit it on the same features and classes."
            )
        for layer, arrays in zip(self._owners(), given, strict=True):
            for name, array in zip(("coef", "intercept"), arrays, strict=True):
                layer.get_parameter(name).detach().copy_(torch.from_numpy(array))

    def extra_repr(self) -> str:
        """A resumed run compares it, and so notices other settings."""
        settings = self.template.get_params(deep=False)
        plain = {k: v for k, v in settings.items() if isinstance(v, str | int | float | tuple)}
        return f"{type(self.template).__name__}, {plain}"

    def _owners(self) -> list[nn.Module]:
        return [*self.layers] or [self]


def _fitted_values(value: Any) -> Any:
    """What preprocessing has learnt, without the last digits, which differ between machines."""
    if isinstance(value, Pipeline):
        return _fitted_values([step for _, step in value.steps])
    if isinstance(value, BaseEstimator):
        learnt = {k: v for k, v in vars(value).items() if k.endswith("_") and k[0] != "_"}
        return [type(value).__name__, _fitted_values(learnt)]
    if isinstance(value, dict):
        return {str(key): _fitted_values(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, np.ndarray | np.generic):
        return _fitted_values(value.tolist())
    if isinstance(value, list | tuple):
        return [_fitted_values(each) for each in value]
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str | int) else None


def _arrays(estimator: Any) -> list[tuple[Array, Array]]:
    """Copies of each layer's coefficients and intercepts."""
    if is_mlp(estimator):
        pairs = list(zip(estimator.coefs_, estimator.intercepts_, strict=True))
    else:
        pairs = [(estimator.coef_, estimator.intercept_)]
    return [(np.array(coef, order="C"), np.array(bias, order="C")) for coef, bias in pairs]
