"""The types and limits of metrics, and how many clients' values merge into one."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from fedcore.errors import InvalidInput

__all__ = ["MAX_METRICS", "MAX_NAME_LENGTH", "Direction", "Merge", "Metrics", "Split"]

Split = Literal["train", "val", "test"]
"""The name of a part of a client's data."""
Direction = Literal["lowest", "highest"]
"""Which end of a metric is best."""
Metrics = dict[str, dict[str, float]]
"""Values by split and then by name, as in `metrics["test"]["loss"]`."""

Merge = Callable[[Sequence[float], Sequence[float]], float]
"""A function that turns the clients' values and their weights into the round's value."""

MAX_METRICS = 1000
"""How many metrics one result may have. Further ones are dropped with a warning."""
MAX_NAME_LENGTH = 200
"""The length at which a metric's name is cut."""


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    if len(values) == 1:
        return values[0]
    return math.fsum(v * w for v, w in zip(values, weights, strict=True)) / math.fsum(weights)


_MERGES: dict[str, Merge] = {
    "mean": _mean,
    "sum": lambda values, weights: math.fsum(values),
    "min": lambda values, weights: min(values),
    "max": lambda values, weights: max(values),
}


def merge_rules(rules: Mapping[str, str | Merge]) -> dict[str, Merge]:
    """The functions that `Federation`'s `merge` names."""
    if not isinstance(rules, Mapping):
        raise InvalidInput(
            f'merge must map metrics to rules, such as {{"errors": "sum"}}, not {rules!r:.100}.'
        )
    return {name: merge_rule(rule) for name, rule in rules.items()}


def merge_rule(rule: str | Merge) -> Merge:
    if callable(rule):
        return rule
    if not isinstance(rule, str) or rule not in _MERGES:
        raise InvalidInput(
            f"There is no merge rule {rule!r}. Use one of {', '.join(_MERGES)}, "
            "or a function of (values, weights)."
        )
    return _MERGES[rule]


def merge(points: Sequence[tuple[float, float]], rule: Merge = _mean) -> float:
    """Merge (value, weight) points. One that is not finite or weighs nothing is left out."""
    usable = [(value, weight) for value, weight in points if weight > 0 and math.isfinite(value)]
    if not usable:
        return next((value for value, weight in points if weight > 0), math.nan)
    try:
        return float(rule(*zip(*usable, strict=True)))
    except (OverflowError, ValueError):  # Finite values whose sum is not.
        return math.nan
    except TypeError as error:
        raise InvalidInput(
            f"A rule of merge is called with (values, weights) and returns a number, but: {error}. "
            "Wrap it, as in lambda values, weights: numpy.median(values)."
        ) from error


def as_number(value: Any) -> float | None:
    """The value as a float, or None for what is not one number, such as text or a vector."""
    if type(value) is float:
        return value
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except Exception:  # It is the user's object, and an odd metric must not cost the update.
        return None


def as_name(name: Any) -> str:
    return str(name)[:MAX_NAME_LENGTH].encode(errors="replace").decode()


def numbers(loss: Any, metrics: Any, dropped: list[str]) -> dict[str, float]:
    """A result's numbers by name. Nested ones are `outer/inner`; the rest goes to `dropped`."""
    found: dict[str, float] = {}
    for name, value in _flatten(metrics, "", depth=4):
        if len(found) == MAX_METRICS:
            dropped.append(name)
            break
        if (number := as_number(value)) is not None:
            found[name] = number
        elif value is not None:
            dropped.append(name)
    if (number := as_number(loss)) is not None:
        found["loss"] = number
    elif loss is not None:
        dropped.append("loss")
    return found


def _flatten(metrics: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth and isinstance(metrics, Mapping):
        for key, value in metrics.items():
            yield from _flatten(value, f"{name}/{key}" if depth < 4 else str(key), depth - 1)
    elif depth < 4:
        yield as_name(name), metrics
    elif metrics is not None:
        yield "metrics", "not a mapping"


def direction_of(name: str, direction: str | None) -> Direction:
    """Which way is better. Only the loss has a default: a wrong guess keeps the worst model."""
    if direction == "lowest" or (direction is None and name == "loss"):
        return "lowest"
    if direction == "highest":
        return "highest"
    given = "" if direction is None else f", not {direction!r}"
    raise InvalidInput(
        f'Say which {name!r} is best: pass direction="lowest" or direction="highest"{given}.'
    )


def check_split(split: str) -> None:
    if split not in ("train", "val", "test"):
        raise InvalidInput(f'There is no split {split!r}. Use "train", "val" or "test".')


def as_cost(value: float, name: str, direction: str | None) -> float:
    """The value with the sign that makes lower better."""
    return value if direction_of(name, direction) == "lowest" else -value
