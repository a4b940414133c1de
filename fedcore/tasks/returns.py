"""Reading what a plain function returns: a loss, metrics, the trained model, several, or none."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from fedcore.errors import InvalidReturnType
from fedcore.results import TestResult, TrainResult
from fedcore.settings.checks import plain
from fedcore.tasks.arrays import ArrayModel
from fedcore.weights.modules import unwrap

R = TypeVar("R", TrainResult, TestResult)

_COUNTS = ("examples", "num_examples", "num-examples")


def without_model(returned: Any, model: nn.Module, passed: Any) -> Any:
    """Give `model` what a trainer returned of it, and return the rest. `passed` is the form in
    which the trainer got it."""
    taken, rest = _take(returned, model)
    if not taken and type(returned) is tuple:
        parts = [_take(each, model) for each in returned]
        taken = any(found for found, _ in parts)
        others = tuple(each for _, each in parts if each is not None)
        rest = others if len(others) > 1 else next(iter(others), None)
    if not taken and isinstance(model, ArrayModel):
        model.hold(passed)
    return rest


def result_of(returned: Any, kind: type[R]) -> R:
    if isinstance(returned, TrainResult | TestResult):
        return kind(returned.loss, returned.metrics, returned.examples)
    if dataclasses.is_dataclass(returned):
        returned = {
            each.name: getattr(returned, each.name) for each in dataclasses.fields(returned)
        }
    elif isinstance(returned, tuple):
        names = getattr(returned, "_fields", [f"result/{n}" for n in range(len(returned))])
        returned = dict(zip(names, returned, strict=True))
    if not isinstance(returned := plain(returned), Mapping):
        return kind(loss=returned)
    metrics = dict(returned)
    counts = [metrics.pop(key) for key in _COUNTS if key in metrics]
    return kind(metrics=metrics, examples=next(iter(counts), None))


def _take(value: Any, model: nn.Module) -> tuple[bool, Any]:
    if isinstance(model, ArrayModel):
        return model.take_from(value)
    if isinstance(value, nn.Module):
        own = set(map(id, model.parameters()))
        if own.isdisjoint(map(id, value.parameters())):  # Otherwise it is the model, or wraps it.
            _load(unwrap(value).state_dict(), model)
        return True, None
    if isinstance(value, Mapping) and any(isinstance(each, Tensor) for each in value.values()):
        inner = unwrap(model)
        if value.keys() >= {name for name, p in inner.named_parameters() if p.requires_grad}:
            _load(inner.state_dict() | dict(value), model)
            return True, None
    return False, value


def _load(state: Mapping[str, Any], model: nn.Module) -> None:
    """Only what differs, since a write to a frozen tensor counts as a change of it."""
    inner = unwrap(model)
    own = inner.state_dict()
    if strangers := sorted(state.keys() ^ own.keys()):
        raise InvalidReturnType(
            f"The trainer returned a model that differs from its own in {strangers[0]!r}. Train "
            "the model that is passed in, or a copy of it."
        )
    changed = {key: value for key, value in state.items() if not _same(own[key], value)}
    if changed:
        inner.load_state_dict(changed, strict=False)


def _same(own: Any, given: Any) -> bool:
    if not (isinstance(own, Tensor) and isinstance(given, Tensor)):
        return False
    return own.equal(given.to(own.device))
