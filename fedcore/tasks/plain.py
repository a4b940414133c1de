"""Reading a function that has no decorator: by its annotations, else by names, else by order."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from fedcore.errors import InvalidTask, MissingDataParam, MissingNetParam
from fedcore.settings.signatures import signature_of
from fedcore.tasks.annotations import lineage
from fedcore.tasks.signature import (
    Spec,
    Wants,
    context_among,
    free_parameters,
    is_model,
    name_of,
    wanted_form,
)

_MODEL = re.compile(r"(\w+_)?(model|net|network)|module|params|parameters|weights")
_DATA = re.compile(r"\w*(loader|data|dataset|batches)|(\w+_)?(dl|ds)|(train|val|valid|test)_?set")
_LOADER = re.compile(r"\w*(loader|batches)|(\w+_)?dl")
_VALIDATION = re.compile(r"(val|dev|eval)\w*")
_INPUTS = re.compile(r"(\w+_)?(x|xs|inputs|features)(_\w+)?")
_TARGETS = re.compile(r"(\w+_)?(y|ys|targets?|labels)(_\w+)?")
_SETTING = re.compile(
    r"device|optimi[sz]er|optim|opt|scheduler|criterion|loss_\w+|args|config|cfg|lr"
    r"|(\w+_)?(epochs?|steps|rate|size)"
)


class PlainSpec(Spec, frozen=True, kw_only=True):
    data_param: str
    targets_param: str | None
    """With it, the data is a pair that is passed as two arguments."""
    val_data_param: str | None


def plain_spec(function: Callable[..., Any], *, trains: bool) -> PlainSpec:
    if not callable(function):
        raise InvalidTask(f"Only a function can be federated, not a {type(function).__name__}.")
    title, free = f"{name_of(function)}()", free_parameters(function, {})
    if inspect.isgeneratorfunction(function):
        raise InvalidTask(f"{title} yields, so a call would run none of it. Return its result.")
    advice = f"Its parameters are: {', '.join(free) or 'none'}."
    parameters = signature_of(function).parameters
    named = (n for n in ("context", "ctx") if n in free and not free[n])
    context = context_among(free) or next(named, None)
    # What has a default is a setting, unless nothing else could be meant.
    left = sorted(
        (n for n in free if n != context),
        key=lambda name: parameters[name].default is not inspect.Parameter.empty,
    )

    def take(*tests: Callable[[str], object]) -> str | None:
        found = next((name for test in tests for name in left if test(name)), None)
        if found is not None:
            left.remove(found)
        return found

    def called(pattern: re.Pattern[str]) -> Callable[[str], object]:
        return lambda name: pattern.fullmatch(name.lower())

    def is_required(name: str) -> bool:
        return parameters[name].default is inspect.Parameter.empty

    def is_data(name: str) -> bool:
        plain_value = any(leaf in (bool, int, float, str) for leaf in free[name])
        unset = is_required(name) or parameters[name].default is None
        return bool(wanted_form(free[name]) or (called(_DATA)(name) and unset and not plain_value))

    def is_anything(name: str) -> bool:
        return is_required(name) and not called(_SETTING)(name)

    def is_annotated_model(name: str) -> bool:
        return any(map(is_model, free[name])) and not called(_SETTING)(name)

    net = take(
        lambda name: is_required(name) and name in ("model", "net"),
        is_annotated_model,
        lambda name: is_required(name) and called(_MODEL)(name),
        lambda name: is_anything(name) and not is_data(name),
        called(_MODEL),
    )
    if net is None:
        raise MissingNetParam(f"{title} has no parameter for the model. Name one 'model'. {advice}")
    val = take(lambda name: trains and is_data(name) and called(_VALIDATION)(name))
    data = take(
        lambda name: is_required(name) and is_data(name), is_anything, is_data, called(_DATA)
    )
    if data is None:
        raise MissingDataParam(f"{title} has no parameter for the data. Name one 'data'. {advice}")
    paired = called(_INPUTS)(data)
    targets = take(lambda name: paired and is_required(name) and called(_TARGETS)(name))
    classes = [leaf for leaf in free[net] if is_model(leaf)]

    def form(name: str) -> Wants:
        return wanted_form(free[name]) or ("loader" if called(_LOADER)(name) else "anything")

    return PlainSpec(
        framework="pytorch",
        net_parameter=net,
        net_parameter_class_name=" | ".join(lineage(leaf)[0] for leaf in classes),
        net_lineages=[lineage(leaf) for leaf in classes if not isinstance(leaf, str)],
        context_parameter=context,
        wants={name: form(name) for name in (data, val) if name is not None},
        data_param=data,
        targets_param=targets,
        val_data_param=val,
    )


def looks_like_accuracy(tester: Callable[..., Any]) -> bool:
    """Whether its code speaks of accuracy, and never of a loss."""
    while isinstance(tester, functools.partial):
        tester = tester.func
    code = getattr(inspect.unwrap(tester), "__code__", None)
    words = " ".join([code.co_name, *code.co_names, *code.co_varnames]).lower() if code else ""
    of_loss = re.search("loss|err|crit|mse|mae|entropy|nll|wrong", words)
    return not of_loss and bool(re.search(r"(\b|_)acc(\b|_|ura)|correct|argmax|hits", words))
