"""Trying a model out, once in each worker, before any client depends on the answer.

Weights and rows are made up from fixed seeds, so every worker finds the same, in whichever round
it started.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional

from fedcore.training.groups.group import Group, SharedModel
from fedcore.training.groups.rows import ClientRows, Form
from fedcore.training.groups.rule import MOST_BYTES
from fedcore.training.groups.stacked import Rates
from fedcore.training.groups.usage import Loss, ModelUsage, made_up_rows, usage_of
from fedcore.training.scoring import score_batch
from fedcore.weights import Weights, size_of, torch_private
from fedcore.work import notices
from fedcore.work.attributes import Attributes
from fedcore.work.seeding import borrowed_globals, seed_globals

_ROWS = 7
"""A prime, which tells rows that follow the batch from those that only happen to."""
_CLOSE = 1e-4
"""How far apart rounding may put two steps, as a share of their length."""
_FOUND: WeakKeyDictionary[nn.Module, dict[Any, ModelUsage]] = WeakKeyDictionary()
"""By a worker's own copy of the model, which meets one task and no other."""


def allows_channels_last(model: nn.Module, loss: Loss, form: Form) -> bool:
    found, layout = _FOUND.setdefault(model, {}), torch.channels_last
    if (form, layout) not in found:
        found[form, layout] = usage_of(model, loss, form, _ROWS, layout)
    return not found[form, layout].obstacle


def usage_in_groups(shared: SharedModel, form: Form) -> ModelUsage:
    """It leaves the model with the weights `shared.start`."""
    found = _FOUND.setdefault(shared.model, {})
    if form not in found:
        with _made_up_weights(shared) as made_up:
            usage = usage_of(shared.model, shared.loss, form, _ROWS)
            usage.factorable = {n: use for n, use in usage.factorable.items() if n in shared.live}
            usage.obstacle = usage.obstacle or _obstacle(made_up, usage, form)
        found[form] = usage
    return found[form]


@contextmanager
def _made_up_weights(shared: SharedModel) -> Iterator[SharedModel]:
    generator, start = torch.Generator().manual_seed(0), {}
    for name, live in shared.live.items():
        values = torch.rand(live.shape, generator=generator)
        if live.ndim > 1:
            values.sub_(0.5).mul_(2 / math.sqrt(max(live.shape[-1], 1)))
        start[name] = values.to(live)
    _load(shared.live, start)
    try:
        yield structs.replace(shared, start=start, rates=Rates(lr=1.0))
    finally:
        _load(shared.live, shared.start)


def _obstacle(shared: SharedModel, usage: ModelUsage, form: Form) -> str:
    """Made-up clients take a step alone and in a group. That shows what `vmap` cannot run, where
    its rule for a call is wrong, and whether `usage.pads`."""
    live = shared.live
    if 8 * size_of(t for name, t in live.items() if name not in usage.factorable) > MOST_BYTES:
        return f"a group would take over {MOST_BYTES >> 20} MiB"
    device, attributes = next(iter(live.values())).device, Attributes(shared.model)
    columns = made_up_rows(form, 2 * _ROWS, device)
    first, second = (_client(columns, slice(half, None, 2), form) for half in (0, 1))
    large = [name for name in usage.factorable if 8 * live[name].nbytes > MOST_BYTES]
    notices.begin()
    try:
        with borrowed_globals(torch.get_num_threads(), device), torch_private.no_vmap_loops():
            for factored in (list(usage.factorable), large):
                if not _steps_as_alone(shared, usage, factored, [first, second]):
                    return "a trial group did not take the step that its clients take alone"
            if shared.loss is not None and usage.one_by_one <= {functional.dropout}:
                short, padding = _client(columns, slice(3), form), structs.replace(usage, pads=True)
                with suppress(Exception):
                    usage.pads = _steps_as_alone(shared, padding, large, [first, short])
    except Exception as error:
        return f"vmap cannot run the model: {error!s:.200}"
    finally:
        attributes.undo()
    return "their training gives a warning" if notices.raised() else ""


def _client(columns: list[Tensor], chosen: slice, form: Form) -> ClientRows:
    tensors = [column[chosen] for column in columns]
    count = len(tensors[0])
    return ClientRows(tensors, None, count, form, [[count]], count)


def _steps_as_alone(
    shared: SharedModel, usage: ModelUsage, factored: list[str], pair: list[ClientRows]
) -> bool:
    live, rows = shared.live, pair[1].tensors
    _load(live, shared.start)
    seed_globals(1, rows[0].device)
    loss = score_batch(shared.loss, shared.model, [each.clone() for each in rows]).loss
    trained = {name: tensor for name, tensor in live.items() if tensor.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    alone = {name: tensor.detach().clone() for name, tensor in live.items()}
    for name, gradient in zip(trained, gradients, strict=True):
        alone[name].sub_(gradient)
    together = {name: torch.empty_like(tensor) for name, tensor in alone.items()}
    Group(shared, usage, factored, pair, [0, 1], trial=True).trained(1, together)
    return _distance(together, alone) <= _CLOSE * _distance(shared.start, alone)


def _distance(left: Mapping[str, Tensor], right: Weights) -> float:
    return math.hypot(*(float(t.float().dist(right[name].float())) for name, t in left.items()))


def _load(live: Weights, values: Mapping[str, Tensor]) -> None:
    for name, tensor in live.items():
        tensor.data.copy_(values[name])
