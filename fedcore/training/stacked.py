"""Training many clients at once, with their parameters stacked along a new first axis.

A small model's step is mostly the cost of calling torch, which this pays once for all of them.
Each client takes the steps that it would take alone, on the same batches, but batched products may
round differently.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedcore.results import TrainResult
from fedcore.training.columns import Columns, columns_of
from fedcore.training.dense import DenseClassifier
from fedcore.training.descent import fusion, stepper
from fedcore.weights import Weights, torch_private
from fedcore.weights.modules import unwrap


def train_stacked(
    model: nn.Module,
    loss: Callable[..., Any],
    data: Sequence[Any],
    seeds: Sequence[int],
    *,
    lr: float,
    epochs: int,
    batch_size: int,
    momentum: float,
    weight_decay: float,
    shuffle: bool,
    fused: bool = False,
) -> list[tuple[TrainResult, Weights] | None]:
    """Clients with equally many rows go together. None is for one that has to be trained alone."""
    trained: list[tuple[TrainResult, Weights] | None] = [None] * len(data)
    model = unwrap(model)
    hooked = any(any(torch_private.tensor_hooks(p)) for p in model.parameters())
    if hooked or next(model.buffers(), None) is not None:
        return trained
    start = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    device = next(iter(start.values())).device
    rates = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    dense = DenseClassifier.of(model, loss, fusion=fusion(**rates) if fused else None)
    for count, group in _by_length(data).items():
        stacked = {name: p.repeat(len(group), *[1] * p.ndim) for name, p in start.items()}
        parameters = list(stacked.values())
        step = stepper(parameters, **rates)
        generators = (
            [torch.Generator().manual_seed(seeds[place]) for place in group] if shuffle else None
        )
        backward = partial(_vmapped_backward, model, loss, stacked)
        total = torch.zeros(len(group), dtype=torch.float64, device=device)
        for _ in range(epochs):
            for x, y in _epoch(list(group.values()), count, batch_size, generators, device):
                for parameter in parameters:
                    parameter.grad = None
                if dense is not None and dense.takes((x[0], y[0])) and y.min() >= 0:
                    losses = dense.backward_stacked(parameters, x, y)
                else:
                    losses = backward(x, y)
                total.add_(losses, alpha=y.shape[1])
                step()
        each = zip(*(tensor.detach().unbind() for tensor in parameters), strict=True)
        for place, mean, own in zip(group, (total / (count * epochs)).tolist(), each, strict=True):
            trained[place] = TrainResult(mean, examples=count), dict(zip(stacked, own, strict=True))
    return trained


def _by_length(data: Sequence[Any]) -> dict[int, dict[int, Columns]]:
    groups: dict[int, dict[int, Columns]] = defaultdict(dict)
    for place, each in enumerate(data):
        if (found := columns_of(each)) is not None and len(found[0]) == 2:
            tensors, rows = found
            groups[(tensors[0] if rows is None else rows).shape[0]][place] = found
    return {count: group for count, group in groups.items() if count and len(group) > 1}


def _epoch(
    clients: list[Columns],
    count: int,
    size: int,
    generators: list[torch.Generator] | None,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of the shape (clients, size, ...). One epoch of all the clients is in memory."""
    orders = [rows for _, rows in clients]
    if generators is not None:
        drawn = [torch.randperm(count, generator=generator) for generator in generators]
        orders = [new if old is None else old[new] for old, new in zip(orders, drawn, strict=True)]

    def gathered(column: int) -> Tensor:
        sources = [tensors[column] for tensors, _ in clients]
        if all(order is None for order in orders):
            return torch.stack(sources)
        whole = sources[0].new_empty(len(sources), count, *sources[0].shape[1:])
        for source, order, out in zip(sources, orders, whole.unbind(), strict=True):
            if source.shape[1:] != out.shape[1:]:
                raise ValueError("The clients' examples differ in shape.")
            if order is None:
                out.copy_(source)
            else:
                torch.index_select(source, 0, order.to(source.device), out=out)
        return whole

    return zip(*(gathered(column).to(device).split(size, 1) for column in (0, 1)), strict=True)


def _vmapped_backward(
    model: nn.Module, loss: Callable[..., Any], stacked: Weights, x: Tensor, y: Tensor
) -> Tensor:
    """A model that draws random numbers raises here, and its clients are then trained alone."""

    def one(parameters: Weights, x: Tensor, y: Tensor) -> Any:
        return loss(functional_call(model, parameters, (x,)), y)

    for tensor in stacked.values():
        tensor.requires_grad_()
    losses: Tensor = vmap(one)(stacked, x.clone(), y)
    losses.sum().backward()
    return losses.detach()
