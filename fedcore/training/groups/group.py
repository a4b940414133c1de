"""The steps of one group of clients, and their updates."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.linalg import vector_norm

from fedcore.results import TrainResult
from fedcore.training.groups.calls import GroupCalls
from fedcore.training.groups.factored import (
    Coefficients,
    FactoredEmbedding,
    FactoredLinear,
    FactoredTensor,
)
from fedcore.training.groups.linear import StackedLinear
from fedcore.training.groups.losses import losses_of
from fedcore.training.groups.rows import ClientGenerators, ClientRows
from fedcore.training.groups.stacked import Rates, StackedTensor
from fedcore.training.groups.steps import GroupStep, lengths_in, schedule_of, steps_with_batches
from fedcore.training.groups.usage import Loss, ModelUsage, replaced
from fedcore.training.scoring import field_of, lone_row_allowed
from fedcore.weights import Weights
from fedcore.weights.torch_private import VmapLevel


class SharedModel(Struct, frozen=True, kw_only=True):
    """What all groups of a block start from."""

    model: nn.Module
    live: Weights
    """The model's tensors that travel. Their values are never read or changed."""
    start: Mapping[str, Tensor]
    loss: Loss
    rates: Rates


class Group:
    """It is a `TrainedGroup` once it is made."""

    def __init__(
        self,
        shared: SharedModel,
        usage: ModelUsage,
        factored: Sequence[str],
        clients: Sequence[ClientRows],
        seeds: Sequence[int],
        *,
        trial: bool = False,
    ) -> None:
        start, rates, live = shared.start, shared.rates, shared.live
        like = next(start[name] for name, tensor in live.items() if tensor.requires_grad)
        schedule = schedule_of(clients, pads=usage.pads)
        lengths = lengths_in(schedule, len(clients))
        self._shared, self._usage, self._trial = shared, usage, trial
        self._generators = [ClientGenerators(seed, like.device) for seed in seeds]
        self._coefficients = Coefficients(lengths, rates, like, aligned=usage.pads)
        self._factored: dict[str, FactoredTensor] = {}
        self._stacked: dict[str, StackedTensor] = {}
        self._layers: dict[int, FactoredTensor | StackedLinear] = {}
        """Those that take their calls over, by the `id` of the model's weight."""
        for name, tensor in live.items():
            kind, rows = usage.factorable.get(name, (None, 0))
            if name in factored:
                self._factored[name] = self._layers[id(tensor)] = (
                    FactoredLinear(start[name], self._coefficients, rows)
                    if kind == "linear"
                    else FactoredEmbedding(start[name], self._coefficients, rates)
                )
                continue
            self._stacked[name] = stack = StackedTensor(start[name], len(clients), rates)
            if kind == "linear":
                self._layers[id(tensor)] = StackedLinear(stack)
        steps = steps_with_batches(schedule, clients, self._generators, like.device)
        taken = [(step, self._step(step, batch)) for step, batch in steps]
        sums, losses = [0.0] * len(clients), iter(torch.cat([each for _, each in taken]).tolist())
        for step, _ in taken:
            for place, count in zip(step.places, step.counts, strict=True):
                sums[place] += count * next(losses)
        self.results = [
            TrainResult(loss=total / sum(client.sizes), examples=client.examples)
            for total, client in zip(sums, clients, strict=True)
        ]

    def norms(self) -> list[float]:
        parts = [layer.norms() for layer in self._factored.values()]
        parts += [vector_norm(change, dim=1) for change in self._changes.values()]
        norms: list[float] = sum(parts[1:], parts[0]).tolist()
        return norms

    def total(self, into: Weights) -> Weights:
        examples = [result.examples for result in self.results]
        weights = next(iter(into.values())).new_tensor(examples)
        for name, layer in self._factored.items():
            layer.total(weights, into[name])
        for name, change in self._changes.items():
            torch.mv(change.T, weights, out=into[name].view(-1))
        return {n: s.values.amax(0) for n, s in self._stacked.items() if n not in self._changes}

    def trained(self, number: int, into: Weights) -> None:
        for name, layer in self._factored.items():
            layer.trained(number, into[name])
        for name, stack in self._stacked.items():
            into[name].copy_(stack.values[number])

    @cached_property
    def _changes(self) -> Weights:
        """Of the stacked tensors that are averaged, with a client to a row."""
        return {
            name: (stack.values - stack.start).reshape(len(self.results), -1)
            for name, stack in self._stacked.items()
            if stack.start.is_floating_point()
        }

    def _step(self, step: GroupStep, batch: list[Tensor]) -> Tensor:
        """Returns each client's loss."""
        live, layers = self._shared.live, self._layers.values()
        own = {
            name: stack.of(step.who).requires_grad_(live[name].requires_grad)
            for name, stack in self._stacked.items()
            if id(live[name]) not in self._layers
        }
        losses = self._losses(step, batch, {id(live[name]): each for name, each in own.items()})
        trained = {name: tensor for name, tensor in own.items() if tensor.requires_grad}
        originals = [tensor for tensor in live.values() if tensor.requires_grad]
        leaves = [layer.leaves() for layer in layers]
        wanted = [*originals, *trained.values(), *(leaf for each in leaves for leaf in each)]
        gradients = iter(torch.autograd.grad(losses.sum(), wanted, allow_unused=True))
        if any([next(gradients) is not None for _ in originals]):  # noqa: C419
            raise RuntimeError("the model reaches a parameter other than by a torch function")
        with torch.no_grad():
            for name, tensor in own.items():
                if name not in trained:
                    self._stacked[name].values[step.who] = tensor
                elif (gradient := next(gradients)) is not None:
                    self._stacked[name].step(step.who, gradient)
            for layer, each in zip(layers, leaves, strict=True):
                layer.step(step, [next(gradients) for _ in each])
            if self._factored:
                self._coefficients.step(step)
        return losses.detach()

    def _losses(self, step: GroupStep, batch: list[Tensor], own: Mapping[int, Tensor]) -> Tensor:
        model, loss, one_by_one = self._shared.model, self._shared.loss, self._usage.one_by_one
        with VmapLevel(len(step.places)) as level:
            rows = list(map(level.batched, batch))
            calls = GroupCalls(
                level, step, own, self._layers, self._generators, one_by_one, trial=self._trial
            )
            with lone_row_allowed(model) if step.size == 1 else nullcontext(), calls:
                result = model(*(rows if loss is None else rows[:-1]))
            if loss is None:
                return level.whole(field_of(result, "loss"))
            outputs = replaced(field_of(result, "logits"), level.whole)
        return losses_of(loss, step, outputs, batch[-1])
