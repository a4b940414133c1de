"""Trying a model out, once in each worker, before any client depends on the answer.

Weights and rows are made up from fixed seeds, so every worker finds the same, in whichever round
it started.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec import structs
from torch import Tensor, nn

from fedcore.training.groups.group import Group, SharedModel
from fedcore.training.groups.rows import ClientRows, Form
from fedcore.training.groups.rule import MOST_BYTES
from fedcore.training.groups.stacked import Rates
from fedcore.training.groups.usage import Loss, Usage, made_up_rows, usage_of
from fedcore.weights import Weights, size_of, torch_private
from fedcore.work.attributes import Attributes
from fedcore.work.seeding import borrowed_globals, seed_globals

_ROWS = 7
"""A prime, which tells rows that follow the batch from those that only happen to."""
_FOUND: WeakKeyDictionary[nn.Module, dict[Any, Usage]] = WeakKeyDictionary()
"""By a worker's own copy of the model, which meets one task and no other."""


def allows_channels_last(model: nn.Module, loss: Loss, form: Form) -> bool:
    found, layout = _FOUND.setdefault(model, {}), torch.channels_last
    if (form, layout) not in found:
        found[form, layout] = usage_of(model, loss, form, _ROWS, layout)
    return not found[form, layout].obstacle


def usage_in_groups(shared: SharedModel, form: Form) -> Usage:
    """It leaves the model with the weights `shared.start`."""
    found = _FOUND.setdefault(shared.model, {})
    if form not in found:
        with _made_up_weights(shared) as made_up:
            usage = usage_of(shared.model, shared.loss, form, _ROWS)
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


def _obstacle(shared: SharedModel, usage: Usage, form: Form) -> str:
    """Two clients take a step alone and in a group. That shows what `vmap` cannot run, and where
    its rule for a call is wrong."""
    live, model = shared.live, shared.model
    device = next(iter(live.values())).device
    columns = made_up_rows(form, 2 * _ROWS, device)
    pair = [
        ClientRows([each[half::2] for each in columns], None, _ROWS, form, [[_ROWS]], _ROWS)
        for half in (0, 1)
    ]
    large = [name for name in usage.factorable if 8 * live[name].nbytes > MOST_BYTES]
    if 8 * size_of(t for name, t in live.items() if name not in usage.factorable) > MOST_BYTES:
        return f"a group would take over {MOST_BYTES >> 20} MiB"
    attributes = Attributes(model)
    try:
        with borrowed_globals(torch.get_num_threads(), device), torch_private.no_vmap_loops():
            expected = _step_alone(shared, pair[1], seed=1)
            for factored in (list(usage.factorable), large):
                group = Group(shared, usage, factored, pair, [0, 1], trial=True)
                group.trained(1, got := {name: torch.empty_like(t) for name, t in live.items()})
                if not _distance(got, expected) <= 1e-3 * _distance(shared.start, expected):
                    return "a trial group did not take the step that its clients take alone"
    except Exception as error:
        return f"vmap cannot run the model: {error!s:.200}"
    finally:
        attributes.undo()
    return ""


def _step_alone(shared: SharedModel, rows: ClientRows, seed: int) -> Weights:
    trained = {name: tensor for name, tensor in shared.live.items() if tensor.requires_grad}
    seed_globals(seed, rows.tensors[0].device)
    loss = shared.loss(shared.model, [tensor.clone() for tensor in rows.tensors])
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    stepped = {name: tensor.detach().clone() for name, tensor in shared.live.items()}
    for name, gradient in zip(trained, gradients, strict=True):
        stepped[name].sub_(gradient)
    return stepped


def _distance(left: Mapping[str, Tensor], right: Weights) -> float:
    return math.hypot(*(float(t.float().dist(right[name].float())) for name, t in left.items()))


def _load(live: Weights, values: Mapping[str, Tensor]) -> None:
    for name, tensor in live.items():
        tensor.data.copy_(values[name])
