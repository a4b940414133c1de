"""What makes a run the same run: a folder is continued only by the federation that began it."""

import hashlib
from collections.abc import Iterator, Mapping
from inspect import isclass, isroutine
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from msgspec import Struct, structs
from torch import Tensor

from fedcore.errors import RunMismatch
from fedcore.events import RunStarted
from fedcore.ports.plan import Plan
from fedcore.ports.stage import Stage
from fedcore.weights import weights_sha256

_LONGEST = 20
"""A list or mapping with more entries than this is logged as a digest."""


def describe(plan: Plan) -> dict[str, Any]:
    """The plan's algorithm as plain values by dotted name, the same in every process."""
    strategy = plan.strategy
    parts = {
        "name": type(strategy).__name__,
        "server_lr": strategy.server_lr,
        "aggregator": strategy.aggregator,
        "pacing": strategy.pacing,
        "stages": plan.stages,
    }
    return {key: value for name, part in parts.items() for key, value in _entries(name, part, 6)}


def check_same(folder: Path | None, before: RunStarted, now: RunStarted) -> None:
    differences = []
    if before.seed != now.seed:
        differences.append(f"the seed is {now.seed}, not {before.seed}")
    if (changed := before.layout.difference(now.layout)) is not None:
        differences.append(f"the model differs: {changed}")
    for key in {**before.strategy, **now.strategy}:
        old, new = before.strategy.get(key), now.strategy.get(key)
        if old != new:
            differences.append(f"the strategy differs: {key} is {new!r}, not {old!r}")
            break
    if differences:
        raise RunMismatch(
            f"The run in {folder} cannot be continued: {'; '.join(differences)}. "
            "Restore the setting, or name a new run_dir."
        )


def _entries(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if value is None or isinstance(value, bool | str):
        yield key, value
    elif isinstance(value, Real):
        yield key, int(value) if isinstance(value, Integral) else _comparable(float(value))
    elif isinstance(value, Tensor):
        yield key, weights_sha256({"": value})
    elif isroutine(value) or isclass(value) or not depth:
        yield key, getattr(value, "__name__", type(value).__name__)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = value.items() if isinstance(value, Mapping) else enumerate(ordered)
        found = [
            entry for name, item in items for entry in _entries(f"{key}.{name}", item, depth - 1)
        ]
        if len(value) > _LONGEST:
            found = [(key, hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:16])]
        yield from found
    else:
        yield key, type(value).__name__
        yield from _entries(key, _fields(value), depth - 1)


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Stage):
        return value.settings()
    if isinstance(value, Struct):
        return structs.asdict(value)
    return {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}


def _comparable(number: float) -> float | str:
    return number if number == number else "nan"
