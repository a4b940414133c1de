"""A run's plain settings, each declared once with its default and its bounds.

`Federation` takes them as arguments, and `Experiment` as keys. The engine reads them from
`RunConfig.settings`. To send one to workers or sites, give `ProtocolConfig`, `WorkerConfig` or the
HTTP protocol a field of its name, which `fill` then sets.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from fedcore.errors import InvalidInput
from fedcore.settings.checks import number, whole_number

S = TypeVar("S", bound=Struct)

_count = partial(whole_number, at_least=1)
_seconds = partial(number, above=0)


def _switch(name: str, value: Any) -> bool:
    return bool(value)


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else (*value,)
    if not all(isinstance(each, str) for each in patterns):
        raise InvalidInput(f'{name} must be names, such as ["backbone", "*.norm"], not {value!r}.')
    return patterns


def _setting(default: Any, check: Callable[[str, Any], Any], *, may_change: bool = False) -> Any:
    """One that `may_change` can have another value when the run is resumed."""
    return field(default=default, metadata={"check": check, "may_change": may_change})


@dataclass(kw_only=True, eq=False, repr=False)
class RunSettings:
    """docs/federation.md explains each."""

    seed: int = _setting(0, partial(whole_number, at_least=0, below=2**63))
    cohort: int | None = _setting(None, _count)
    quorum: int = _setting(1, _count)
    over_select: int = _setting(0, partial(whole_number, at_least=0))
    round_deadline: float | None = _setting(None, _seconds, may_change=True)
    client_timeout: float | None = _setting(None, _seconds, may_change=True)
    test_timeout: float | None = _setting(None, _seconds, may_change=True)
    max_examples: int = _setting(10**9, partial(_count, below=2**53))
    test_every: int = _setting(1, _count, may_change=True)
    measure_bytes: bool = _setting(False, _switch)
    overlap: bool | None = _setting(None, _switch, may_change=True)
    block_size: int | None = _setting(None, _count)
    threads: int = _setting(1, _count)
    also_federate: Sequence[str] = _setting((), _patterns, may_change=True)
    strict: bool = _setting(False, _switch, may_change=True)
    baseline: bool = _setting(False, _switch, may_change=True)


MAY_CHANGE = tuple(each.name for each in fields(RunSettings) if each.metadata["may_change"])


def checked_settings(source: object) -> RunSettings:
    """The settings among the attributes of a `Federation` or an `Experiment`."""
    values = {}
    for each in fields(RunSettings):
        if (value := getattr(source, each.name)) is not None or each.default is not None:
            values[each.name] = each.metadata["check"](each.name, value)
    return RunSettings(**values)


def fill(kind: type[S], values: Mapping[str, Any], **more: Any) -> S:
    """Build a struct from those of the `values` that it has fields for, and from `more`."""
    return kind(**{name: values[name] for name in kind.__struct_fields__ if name in values} | more)
