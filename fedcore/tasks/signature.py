"""Reading a function's signature: which parameter is the model, which the data, which the rest."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct
from torch import nn

from fedcore.context import Context
from fedcore.errors import InvalidReturnType, InvalidTask, MissingDataParam, MissingNetParam
from fedcore.results import TestResult, TrainResult
from fedcore.settings.signatures import signature_of
from fedcore.tasks.annotations import Leaf, leaves, lineage, scope_of

Wants = Literal["loader", "dataset", "either", "anything"]

_MODELS = ("Module", "PreTrainedModel", "PeftModel", "SentenceTransformer")


class Spec(Struct, frozen=True, kw_only=True):
    framework: str
    net_parameter: str
    net_parameter_class_name: str
    net_lineages: list[list[str]]
    """For each class that the annotation allows, its name and its bases' names."""
    context_parameter: str | None
    wants: dict[str, Wants]


class TrainerSpec(Spec, frozen=True, kw_only=True):
    train_data_param: str
    val_data_param: str | None
    extra_train_kwargs: list[str]


class TesterSpec(Spec, frozen=True, kw_only=True):
    test_data_param: str
    extra_test_kwargs: list[str]


def trainer_spec(function: Callable[..., Any], framework: str, caller: Mapping[str, Any]) -> Spec:
    shared, data, extra = _read(function, TrainResult, caller, loaders=2)
    return TrainerSpec(
        framework=framework,
        train_data_param=data[0],
        val_data_param=data[1] if data[1:] else None,
        extra_train_kwargs=extra,
        **shared,
    )


def tester_spec(function: Callable[..., Any], framework: str, caller: Mapping[str, Any]) -> Spec:
    shared, data, extra = _read(function, TestResult, caller, loaders=1)
    return TesterSpec(
        framework=framework, test_data_param=data[0], extra_test_kwargs=extra, **shared
    )


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def free_parameters(
    function: Callable[..., Any], caller: Mapping[str, Any]
) -> dict[str, list[Leaf]]:
    """Those that no `partial` has filled, each with the classes that its annotation allows."""
    scope = scope_of(function, caller)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return {
        p.name: [] if p.annotation is p.empty else list(leaves(p.annotation, scope))
        for p in _named(function)
        if p.name not in bound
    }


def context_among(free: Mapping[str, list[Leaf]]) -> str | None:
    return next((n for n, found in free.items() if Context in found or "Context" in found), None)


def _named(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return [
        parameter
        for place, parameter in enumerate(signature_of(function).parameters.values())
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and not (place == 0 and parameter.name in ("self", "cls"))
    ]


def _read(
    function: Callable[..., Any], result: type, caller: Mapping[str, Any], loaders: int
) -> tuple[dict[str, Any], list[str], list[str]]:
    if not callable(function):
        raise InvalidTask(f"Only a function can be federated, not a {type(function).__name__}.")
    signature, scope, title = (
        signature_of(function),
        scope_of(function, caller),
        name_of(function),
    )
    if not any(result.__name__ in lineage(x) for x in leaves(signature.return_annotation, scope)):
        raise InvalidReturnType(
            f"{title}() must return a {result.__name__}. Annotate it with '-> {result.__name__}', "
            f"and return {result.__name__}(loss=...)."
        )
    free = free_parameters(function, caller)
    listing = f"Its parameters are: {', '.join(free) or 'none'}."

    wants = {name: wanted for name, found in free.items() if (wanted := wanted_form(found))}
    context = context_among(free)
    others = {name: found for name, found in free.items() if name not in wants and name != context}
    # A class that is defined further down cannot be looked up yet; failing all else, it is that.
    net, classes = (
        _first(others, is_model) or _first(others, lambda x: isinstance(x, str)) or ("", [])
    )
    if not net:
        raise MissingNetParam(
            f"{title}() has no parameter for the model. Annotate one with torch.nn.Module or a "
            f"subclass, as in 'model: nn.Module'. {listing}"
        )
    if not wants:
        raise MissingDataParam(
            f"{title}() has no parameter for the data. Annotate one with DataLoader or Dataset, "
            f"as in 'data: DataLoader'. {listing}"
        )
    data = list(wants)[:loaders]
    shared = {
        "net_parameter": net,
        "net_parameter_class_name": " | ".join(lineage(leaf)[0] for leaf in classes),
        "net_lineages": [lineage(leaf) for leaf in classes if not isinstance(leaf, str)],
        "context_parameter": context,
        "wants": wants,
    }
    return shared, data, [p.name for p in _named(function) if p.name not in (net, context, *data)]


def _first(
    parameters: Mapping[str, list[Leaf]], fits: Callable[[Leaf], bool]
) -> tuple[str, list[Leaf]] | None:
    for name, found in parameters.items():
        if fitting := [leaf for leaf in found if fits(leaf)]:
            return name, fitting
    return None


def is_model(leaf: Leaf) -> bool:
    return leaf in _MODELS if isinstance(leaf, str) else issubclass(leaf, nn.Module)


def wanted_form(found: list[Leaf]) -> Wants | None:
    names = [name for leaf in found for name in lineage(leaf)]
    loader = "DataLoader" in names
    dataset = any(name.endswith("Dataset") or name == "DatasetDict" for name in names)
    if loader and dataset:
        return "either"
    return "loader" if loader else "dataset" if dataset else None
