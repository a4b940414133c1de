"""Who trains together, and which weights are factored: a rule of shapes and row counts alone.

It compares estimates in nanoseconds of one core. They are constants, and no timing, so that the
choice, and with it the rounding, is the same on every machine.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from torch import Tensor

from fedcore.training.groups.rows import ClientRows
from fedcore.training.groups.stacked import Rates
from fedcore.training.groups.steps import lengths_in, schedule_of
from fedcore.training.groups.usage import ModelUsage

MOST_BYTES = 256 << 20
"""What one group may hold: its clients' rows, copies, factors and activations."""
_LARGEST_BLOCK = 32

_MARGIN = 0.85
"""A group must cost less than this share of training alone, as the estimates are rough."""


class _Costs(Struct, frozen=True, kw_only=True):
    client: float
    step: float
    call: float
    """For each torch call of a step."""
    weight: float
    """For each number of a weight, in one client's step."""


_ALONE = _Costs(client=600e3, step=200e3, call=70e3, weight=1.6)
_WITHOUT_AUTOGRAD = _Costs(client=600e3, step=80e3, call=18e3, weight=0.6)
_TOGETHER = _Costs(client=80e3, step=350e3, call=140e3, weight=0.9)
_GROUP = 700e3
_PRODUCT = 0.06
"""For each multiplication, in a layer's matrix or between a new row and an earlier one."""
_VALUE = 3.0
"""For each number of the inputs and activations, which in a group do not stay in the cache."""


class RuleInput(Struct, frozen=True):
    usage: ModelUsage
    tensors: Mapping[str, Tensor]
    """Those that travel."""
    rates: Rates


class Choice(Struct, frozen=True):
    places: list[int]
    factored: list[str] | None = None
    """None trains these clients one by one."""
    reason: str = ""


class _Estimate(Struct, frozen=True):
    factored: list[str]
    alone: float
    together: float
    bytes: float


def block_size(sample: Sequence[ClientRows], given: RuleInput, cohort: int) -> int | None:
    """Large blocks leave workers idle, so they must at least halve the work to be chosen."""
    size = min(_LARGEST_BLOCK, math.ceil(cohort / 2))
    typical = sorted(sample, key=lambda each: sum(each.sizes))[len(sample) // 2]
    estimate = _estimate([typical] * size, given)
    return size if 2 * estimate.together < estimate.alone else None


def choices(clients: Mapping[int, ClientRows], given: RuleInput) -> Iterator[Choice]:
    """For clients whose examples have one form."""
    longest_first = sorted(clients, key=lambda place: -sum(clients[place].sizes))
    yield from _choices(longest_first, clients, given)


def _choices(
    places: list[int],
    clients: Mapping[int, ClientRows],
    given: RuleInput,
) -> Iterator[Choice]:
    # A client with far more rows than the others would take most of its steps alone, and slowly.
    rows = [clients[place] for place in places]
    middle = sum(rows[len(rows) // 2].sizes)
    long = sum(sum(each.sizes) > 2 * middle for each in rows)
    estimates = [_estimate(rows[first:], given) for first in range(long + 1)]
    first, best = min(enumerate(estimates), key=lambda each: each[1].together - each[1].alone)
    if best.together >= _MARGIN * best.alone:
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
            yield from _choices(half, clients, given)


def _estimate(clients: Sequence[ClientRows], given: RuleInput) -> _Estimate:
    usage, tensors = given.usage, given.tensors
    steps = schedule_of(clients, pads=usage.pads)
    lengths = lengths_in(steps, len(clients))
    count, rows = len(clients), sum(lengths)
    turns = sum(len(places) for _, places in steps)
    pairs = sum(length * length for length in lengths) / 2
    # An accelerator has bandwidth to spare: there the calls are what takes the time.
    work = 1.0 if next(iter(tensors.values())).is_cpu else 0.02
    single = _WITHOUT_AUTOGRAD if usage.dense else _ALONE
    alone = count * single.client + turns * (single.step + usage.calls * single.call)
    together = _GROUP + count * _TOGETHER.client + work * rows * usage.values * _VALUE
    together += len(steps) * (_TOGETHER.step + usage.calls * _TOGETHER.call)
    numbers = 2 * usage.values * max(size * len(places) for size, places in steps)
    numbers += sum(c.count for c in clients) * sum(math.prod(s) for s, _ in clients[0].form)
    real_rows, factored = sum(sum(client.sizes) for client in clients), []
    for name, tensor in tensors.items():
        size, (kind, each) = tensor.numel(), usage.factorable.get(name, (None, 0))
        products = each * size * _PRODUCT if kind == "linear" else 0
        alone += work * ((turns + count) * size * single.weight + real_rows * products)
        # Only a linear layer's copies step in place.
        weight = (
            _TOGETHER.weight
            if kind == "linear" and not given.rates.moves_without_gradient
            else 2 * _ALONE.weight
        )
        cost, held = (turns + count) * size * weight, 4 * count * size
        if kind == "linear":
            width = sum(tensor.shape)
            other = each * each * pairs * width * _PRODUCT + len(steps) * size * _TOGETHER.weight
            kept = each * width * (count * max(lengths) + 2 * rows)
        elif kind == "embedding":
            looked_up = each * rows * tensor.shape[1]
            other = looked_up * _VALUE + size
            kept = 4 * min(looked_up, count * size) + count * len(tensor)
        if kind and (other := other + len(steps) * 2 * _TOGETHER.call / work) < cost:
            cost, held = other, kept + 2 * size
            factored.append(name)
        together += work * (cost + rows * products)
        numbers += held
    return _Estimate(
        factored,
        alone,
        together,
        numbers * max(t.element_size() for t in tensors.values() if t.is_floating_point()),
    )
