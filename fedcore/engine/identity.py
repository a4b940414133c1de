"""What makes a run the same run: a folder is continued only by the federation that began it."""

import hashlib
from collections.abc import Iterator, Mapping
from inspect import isclass, isroutine
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from msgspec import Struct, structs
from torch import Tensor

from fedcore.engine.run_config import RunConfig
from fedcore.errors import RunMismatch
from fedcore.events import RunStarted
from fedcore.formats import identifier_of
from fedcore.ports.plan import ENDLESS, Plan
from fedcore.ports.stage import Stage
from fedcore.settings.signatures import signature_of
from fedcore.weights import weights_sha256
from fedcore.weights.modules import layout_of

_LONGEST = 20
"""A list or mapping with more entries than this is logged as a digest."""


def describe(plan: Plan, *, defaults: bool = True) -> dict[str, Any]:
    """The plan's algorithm as plain values by dotted name, the same in every process.

    Without `defaults`, the fields of its parts that are at their default are left out.
    """
    strategy = plan.strategy
    parts = {
        "name": identifier_of(type(strategy)),
        "server_lr": strategy.server_lr,
        "aggregator": strategy.aggregator,
        "pacing": strategy.pacing,
        "stages": plan.stages,
    }
    return dict(
        entry for name, part in parts.items() for entry in _entries(name, part, 6, defaults)
    )


def describe_part(name: str, part: object) -> dict[str, Any]:
    return dict(_entries(name, part, 6, True))


def opening(run_config: RunConfig) -> RunStarted:
    terms = run_config.setup.terms
    return RunStarted(
        rounds=None if terms.rounds == ENDLESS else terms.rounds,
        clients=len(run_config.roster),
        seed=terms.seed,
        layout=terms.layout,
        strategy=describe(run_config.plan),
        framework=run_config.setup.task.framework,
    )


def check_same(folder: Path | None, before: RunStarted, now: RunStarted, config: RunConfig) -> None:
    differences = []
    if before.seed != now.seed:
        differences.append(f"the seed is {now.seed}, not {before.seed}")
    changed, terms = before.layout.difference(now.layout), config.setup.terms
    if changed is not None:
        # More tensors may travel from now on, if they have the values that they had when frozen.
        local, known = now.layout.having("local").__contains__, before.layout.tensors
        layout = layout_of(config.setup.model, local, terms.also_federate, within=known)
        changed = before.layout.difference(layout)
    if changed is not None:
        differences.append(f"the model differs: {changed}")
    # A field that was added since the run began is no difference while it has its default.
    for key in before.strategy | describe(config.plan, defaults=False):
        old, new = before.strategy.get(key), now.strategy.get(key)
        if old != new:
            differences.append(f"the strategy differs: {key} is {new!r}, not {old!r}")
            break
    if differences:
        raise RunMismatch(
            f"The run in {folder} cannot be continued: {'; '.join(differences)}. "
            "Restore the setting, or name a new run_dir."
        )


def _entries(key: str, value: Any, depth: int, defaults: bool) -> Iterator[tuple[str, Any]]:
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
            entry
            for name, item in items
            for entry in _entries(f"{key}.{name}", item, depth - 1, defaults)
        ]
        if len(value) > _LONGEST:
            found = [(key, hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:16])]
        yield from found
    else:
        yield key, identifier_of(type(value))
        yield from _entries(key, _fields(value, defaults), depth - 1, defaults)


def _fields(value: Any, defaults: bool) -> Mapping[str, Any]:
    if not isinstance(value, Struct):
        return {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    found = value.settings() if isinstance(value, Stage) else structs.asdict(value)
    stored = dict(zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True))
    return {
        stored.get(name, name): item
        for name, item in found.items()
        if defaults or not _is_default(type(value), name, item)
    }


def _is_default(kind: type, name: str, value: Any) -> bool:
    parameter = signature_of(kind).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        return False
    if repr(parameter.default) == "<factory>":  # How msgspec shows an empty list, dict or set.
        return isinstance(value, list | dict | set) and not value
    return list(_entries("", value, 6, True)) == list(_entries("", parameter.default, 6, True))


def _comparable(number: float) -> float | str:
    return number if number == number else "nan"
