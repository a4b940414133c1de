"""A run's plain settings, each declared once with its default and its bounds.

`Federation` takes them as arguments, and `Experiment` as keys. The engine reads them from
`RunConfig.settings`. To send one to workers or sites, give `ProtocolConfig`, `WorkerConfig` or the
HTTP protocol a field of its name, which `fill` then sets.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any, TypeVar, get_args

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


@dataclass(frozen=True)
class _Rule:
    check: Callable[[str, Any], Any]
    may_change: bool = False
    """Whether the setting can have another value when the run is resumed."""


@dataclass(kw_only=True, eq=False, repr=False)
class RunSettings:
    """The settings of a `Federation` that are plain values."""

    seed: Annotated[int, _Rule(partial(whole_number, at_least=0, below=2**63))] = 0
    """The seed from which all sampling, shuffling and dropout derive."""
    cohort: Annotated[int | None, _Rule(_count)] = None
    """How many clients train in each round. The default is all of them."""
    quorum: Annotated[int, _Rule(_count)] = 1
    """The fewest updates with any weight that a round needs. With fewer, it keeps the old model,
    says why in `RoundCompleted.skipped`, and changes no client's or stage's state.
    """
    over_select: Annotated[int, _Rule(partial(whole_number, at_least=0))] = 0
    """How many clients to ask beyond `cohort`. The round closes with the first `cohort` updates,
    and the others get an `UpdateRejected`.
    """
    round_deadline: Annotated[float | None, _Rule(_seconds, may_change=True)] = None
    """Seconds after which a round closes with the updates that it has.

    Late ones get an `UpdateRejected`. The time that workers take to start does not count. Each
    exchange of a stage's messages, and the clients' tests, have as long again, and a client that
    misses one gets a `ClientFailed`.
    """
    client_timeout: Annotated[float | None, _Rule(_seconds, may_change=True)] = None
    """Seconds that one call of the trainer or the tester may take. A slower client gets a
    `ClientFailed`. Its worker is replaced, and the other clients of its block run again.
    """
    test_timeout: Annotated[float | None, _Rule(_seconds, may_change=True)] = None
    """Seconds that the central test may take. If it takes longer, or fails, the run fails.

    By default there is a limit only with a `client_timeout`: five times as long. If the test has
    over five times the rows of a median client, the limit grows with its rows.
    """
    max_examples: Annotated[int, _Rule(partial(_count, below=2**53))] = 10**9
    """The largest count of examples that an update may claim. An update whose count is larger,
    negative or not whole is rejected.
    """
    test_every: Annotated[int, _Rule(_count, may_change=True)] = 1
    """Test in the rounds that are multiples of this. The final model is always tested."""
    measure_bytes: Annotated[bool, _Rule(_switch)] = False
    """Encode each update, so that the log has its true size on the wire rather than the size of its
    tensors.
    """
    overlap: Annotated[bool | None, _Rule(_switch, may_change=True)] = None
    """Let `Processes` train a round while the one before is tested and committed.

    It is on by default for `LocalSGD`. The weights and the log are the same, but the run holds one
    more copy of the weights, and a trainer may run for a round whose predecessor a crash takes
    back. Rounds cannot overlap where one needs the last one's result first: with stopping rules,
    schedules, a `config` function, a sampler that reads the store, deadlines, privacy, SCAFFOLD or
    FedBuff. True then causes a warning.
    """
    block_size: Annotated[int | None, _Rule(_count)] = None
    """How many clients a worker sums before it hands the sum over. It changes the rounding.

    The default follows from the cohort's size, and never from the workers. Larger blocks move and
    hold less for a large model, but a round cannot use more workers than it has blocks. Where
    `LocalSGD(fast=True)` should halve the work, the default is half the cohort, up to 32, and a
    worker holds the data of a whole block at once.
    """
    threads: Annotated[int, _Rule(_count)] = 1
    """How many threads torch uses for each client. It can change the rounding."""
    also_federate: Annotated[Sequence[str], _Rule(_patterns, may_change=True)] = ()
    """Frozen layers or tensors that are to be federated all the same, such as a backbone that the
    trainer thaws. Names may hold wildcards, as in `"*.norm"`.
    """
    strict: Annotated[bool, _Rule(_switch, may_change=True)] = False
    """End the run with `errors.WarningAsError` at its first warning. The round under way is
    completed first, and the run can be resumed.
    """
    baseline: Annotated[bool, _Rule(_switch, may_change=True)] = False
    """Test the starting model before round 1. The metrics are `result.baseline`."""


_RULES: dict[str, _Rule] = {each.name: get_args(each.type)[1] for each in fields(RunSettings)}
MAY_CHANGE = tuple(name for name, rule in _RULES.items() if rule.may_change)


def checked_settings(source: object) -> RunSettings:
    """The settings among the attributes of a `Federation` or an `Experiment`."""
    values = {}
    for each in fields(RunSettings):
        if (value := getattr(source, each.name)) is not None or each.default is not None:
            values[each.name] = _RULES[each.name].check(each.name, value)
    return RunSettings(**values)


def fill(kind: type[S], values: Mapping[str, Any], **more: Any) -> S:
    """Build a struct from those `values` that it has fields for, and from `more`."""
    return kind(**{name: values[name] for name in kind.__struct_fields__ if name in values} | more)
