"""The steps of one group of clients, and their updates."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.func import vmap
from torch.linalg import vector_norm

from fedcore.results import TrainResult
from fedcore.training.groups.calls import GroupCalls
from fedcore.training.groups.factored import (
    Coefficients,
    FactoredEmbedding,
    FactoredLinear,
    FactoredTensor,
)
from fedcore.training.groups.rows import (
    ClientGenerators,
    ClientRows,
    GroupBatches,
    GroupStep,
    schedule,
)
from fedcore.training.groups.stacked import Rates, StackedTensor
from fedcore.training.groups.usage import Loss, Usage
from fedcore.weights import Weights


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
        usage: Usage,
        factored: Sequence[str],
        clients: Sequence[ClientRows],
        seeds: Sequence[int],
        *,
        trial: bool = False,
    ) -> None:
        start, rates, live = shared.start, shared.rates, shared.live
        like = next(start[name] for name, tensor in live.items() if tensor.requires_grad)
        lengths = [client.length for client in clients]
        self._shared, self._usage, self._trial = shared, usage, trial
        self._generators = [ClientGenerators(seed, like.device) for seed in seeds]
        self._coefficients = Coefficients(lengths, rates, like) if factored else None
        self._factored: dict[str, FactoredTensor] = {}
        for name in factored:
            assert self._coefficients is not None
            kind, rows = usage.factorable[name]
            self._factored[name] = (
                FactoredLinear(start[name], self._coefficients, rows)
                if kind == "linear"
                else FactoredEmbedding(start[name], self._coefficients, rates)
            )
        self._stacked = {
            name: StackedTensor(start[name], len(clients), rates)
            for name in live
            if name not in factored
        }
        batches = GroupBatches(clients, self._generators, like.device)
        seen, steps, losses = [0] * len(clients), schedule(clients), []
        for size, places in steps:
            step = GroupStep(size, places, [seen[p] for p in places], max(lengths), like.device)
            losses.append(self._step(step, batches.take(step)))
            for place in places:
                seen[place] += size
        sums, each = [0.0] * len(clients), iter(torch.cat(losses).tolist())
        for size, places in steps:
            for place in places:
                sums[place] += size * next(each)
        self.results = [
            TrainResult(loss=total / length, examples=client.examples)
            for total, length, client in zip(sums, lengths, clients, strict=True)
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
        shared, live = self._shared, self._shared.live
        own = {
            name: stack.of(step.who).detach().requires_grad_(live[name].requires_grad)
            for name, stack in self._stacked.items()
        }
        stacked = {id(live[name]): tensor for name, tensor in own.items()}
        factored = {id(live[name]): layer for name, layer in self._factored.items()}

        def loss(*batch: Tensor) -> Tensor:
            one_by_one, generators = self._usage.one_by_one, self._generators
            with GroupCalls(step, stacked, factored, generators, one_by_one, trial=self._trial):
                return shared.loss(shared.model, batch)

        losses: Tensor = vmap(loss)(*batch)
        trained = {name: tensor for name, tensor in own.items() if tensor.requires_grad}
        originals = [tensor for tensor in live.values() if tensor.requires_grad]
        leaves = [layer.leaves() for layer in self._factored.values()]
        wanted = [*originals, *trained.values(), *(leaf for each in leaves for leaf in each)]
        ones = losses.new_ones(len(step.places))
        gradients = iter(torch.autograd.grad(losses, wanted, ones, allow_unused=True))
        if any([next(gradients) is not None for _ in originals]):  # noqa: C419
            raise RuntimeError("the model reaches a parameter other than by a torch function")
        with torch.no_grad():
            for name, tensor in own.items():
                if name not in trained:
                    self._stacked[name].values[step.who] = tensor
                elif (gradient := next(gradients)) is not None:
                    self._stacked[name].step(step.who, gradient)
            for layer, each in zip(self._factored.values(), leaves, strict=True):
                layer.step(step, [next(gradients) for _ in each])
            if self._coefficients is not None:
                self._coefficients.step(step)
        return losses.detach()
