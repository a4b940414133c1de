"""Who trains together, and which weights are factored: a rule of shapes and row counts alone.

It compares estimates in nanoseconds of one core. They are constants, and no timing, so that the
choice, and with it the rounding, is the same on every machine.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from torch import Tensor

from fedcore.training.groups.rows import ClientRows, schedule
from fedcore.training.groups.usage import Usage

MOST_BYTES = 256 << 20
"""What one group may hold: its clients' rows, copies, factors and activations."""
_LARGEST_BLOCK = 32

_STEP_ALONE, _STEP_TOGETHER = 40_000, 250_000
_CALL_ALONE, _CALL_TOGETHER = 12_000, 60_000
_CLIENT_ALONE = 150_000
"""Resetting the model, and checking and summing an update."""
_WEIGHT_ALONE, _WEIGHT_STACKED, _WEIGHT_SHARED = 0.5, 1.5, 0.3
"""For each number of a weight, in a client's step; or if it is shared, in the group's."""
_VALUE_TOGETHER = 0.5
"""For each number of the activations, which no longer stay in the cache."""
_FACTOR = 0.15
"""For each product of a new row's number with an earlier row's."""
_LOOKUP = 3.0
"""For each number that an embedding gives."""


class Choice(Struct, frozen=True):
    places: list[int]
    factored: list[str] | None = None
    """None trains these clients one by one."""
    reason: str = ""


class _Estimate(Struct, frozen=True):
    factored: list[str]
    together: float
    saving: float
    bytes: float


def block_size(
    sample: Sequence[ClientRows], usage: Usage, tensors: Mapping[str, Tensor], cohort: int
) -> int | None:
    """Large blocks leave workers idle, so they must at least halve the work to be chosen."""
    size = min(_LARGEST_BLOCK, math.ceil(cohort / 2))
    if not sample:
        return size
    typical = sorted(sample, key=lambda each: each.length)[len(sample) // 2]
    estimate = _estimate([typical] * size, usage, tensors)
    return size if estimate.saving > estimate.together else None


def choices(
    clients: Mapping[int, ClientRows], usage: Usage, tensors: Mapping[str, Tensor]
) -> Iterator[Choice]:
    """For clients whose examples have one form. `tensors` are those that travel."""
    yield from _choices(sorted(clients, key=lambda p: -clients[p].length), clients, usage, tensors)


def _choices(
    places: list[int],
    clients: Mapping[int, ClientRows],
    usage: Usage,
    tensors: Mapping[str, Tensor],
) -> Iterator[Choice]:
    def estimate(some: list[int]) -> _Estimate:
        return _estimate([clients[place] for place in some], usage, tensors)

    first, best = 0, estimate(places)
    # A client with far more rows than the others would take most of its steps alone, and slowly.
    while first + 1 < len(places) and clients[places[first]].length > clients[places[-1]].length:
        if (rest := estimate(places[first + 1 :])).saving <= best.saving:
            break
        first, best = first + 1, rest
    if best.saving <= 0:
        yield Choice(places, reason="for so few clients with so many rows, that is faster")
        return
    if first:
        yield Choice(places[:first], reason="they have far more rows than the others")
    if best.bytes <= MOST_BYTES:
        yield Choice(places[first:], best.factored)
    elif (count := len(places) - first) < 4:
        yield Choice(places[first:], reason=f"a group would take over {MOST_BYTES >> 20} MiB")
    else:
        for half in (places[first : first + count // 2], places[first + count // 2 :]):
            yield from _choices(half, clients, usage, tensors)


def _estimate(
    clients: Sequence[ClientRows], usage: Usage, tensors: Mapping[str, Tensor]
) -> _Estimate:
    steps, lengths = schedule(clients), [client.length for client in clients]
    count, rows = len(clients), sum(lengths)
    turns = sum(len(places) for _, places in steps)
    pairs = sum(length * length for length in lengths) / 2
    # An accelerator has bandwidth to spare: there the calls are what takes the time.
    work = 1.0 if next(iter(tensors.values())).is_cpu else 0.02
    alone = turns * (_STEP_ALONE + usage.calls * _CALL_ALONE) + count * _CLIENT_ALONE
    together = len(steps) * (_STEP_TOGETHER + usage.calls * _CALL_TOGETHER)
    together += work * rows * usage.values * _VALUE_TOGETHER
    numbers = 2 * usage.values * max(size * len(places) for size, places in steps)
    numbers += sum(c.count for c in clients) * sum(math.prod(s) for s, _ in clients[0].form)
    factored = []
    for name, tensor in tensors.items():
        size = tensor.numel()
        alone += work * (turns + count) * size * _WEIGHT_ALONE
        cost, held = (turns + count) * size * _WEIGHT_STACKED, 4 * count * size
        if name in usage.factorable:
            kind, each = usage.factorable[name]
            if kind == "linear":
                width = sum(tensor.shape)
                other = each * each * pairs * width * _FACTOR + len(steps) * size * _WEIGHT_SHARED
                kept = each * width * (count * max(lengths) + 2 * rows)
            else:
                looked_up = each * rows * tensor.shape[1]
                other, kept = looked_up * _LOOKUP + size, 4 * min(looked_up, count * size)
                kept += count * len(tensor)
            if (other := other + len(steps) * _CALL_TOGETHER / work) < cost:
                cost, held = other, kept + 2 * size
                factored.append(name)
        together += work * cost
        numbers += held
    return _Estimate(factored, together, alone - together, numbers * 4)
