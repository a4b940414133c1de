"""The model's torch calls in one step of a group, with the clients' tensors in place of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedcore.training.groups.factored import FactoredEmbedding
from fedcore.training.groups.linear import GroupLinear
from fedcore.training.groups.rows import ClientGenerators
from fedcore.training.groups.steps import GroupStep
from fedcore.training.groups.usage import kind_of_call, replaced, tensors_in
from fedcore.weights.torch_private import VmapLevel

_NESTED = (tuple, list, dict)


class GroupCalls(TorchFunctionMode):
    """The tables are by the `id` of the model's tensor."""

    def __init__(
        self,
        level: VmapLevel,
        step: GroupStep,
        stacked: Mapping[int, Tensor],
        layers: Mapping[int, object],
        generators: Sequence[ClientGenerators],
        one_by_one: set[Any],
        *,
        trial: bool,
    ) -> None:
        """In a `trial`, a function that `vmap` cannot run is added to `one_by_one`."""
        super().__init__()
        self._level = level
        self._step = step
        self._stacked = {key: level.batched(tensor) for key, tensor in stacked.items()}
        self._layers = layers
        self._generators = generators
        self._one_by_one = one_by_one
        self._trial = trial

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        own = self._stacked.get
        arguments = [
            own(id(each), each) if type(each) not in _NESTED else replaced(each, self._own)
            for each in arguments
        ]
        options = replaced(options, self._own) if options else {}
        if kind_of_call(function, arguments, options):
            layer = self._layers.get(id(arguments[1]))
            if isinstance(layer, GroupLinear):
                return self._linear(layer, *arguments, **options)
            if isinstance(layer, FactoredEmbedding):
                return self._embedding(layer, arguments[0], options)
        if function is functional.dropout:
            return self._dropout(*arguments, **options)
        # `vmap` would spare the padding row of the first client's table, and of no other's.
        padded = function is functional.embedding and options["padding_idx"] is not None
        if function not in self._one_by_one and not (
            padded and self._level.is_batched(arguments[1])
        ):
            try:
                return function(*arguments, **options)
            except RuntimeError:
                if not self._trial:
                    raise
                self._one_by_one.add(function)
        return self._for_each(function, arguments, options)

    def _own(self, tensor: Tensor) -> Tensor:
        return self._stacked.get(id(tensor), tensor)

    def _linear(
        self, layer: GroupLinear, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        with (level := self._level).outside:
            bias = None if bias is None else level.whole(bias)
            outputs = layer(self._step, level.whole(x), weight, bias)
        return level.batched(outputs)

    def _embedding(self, layer: FactoredEmbedding, ids: Tensor, options: Any) -> Tensor:
        padding = options["padding_idx"]
        with (level := self._level).outside:
            rows = layer(self._step, ids := level.whole(ids), padding)
            if "mode" in options:  # A bag.
                counts = ids != (-1 if padding is None else padding % len(layer.start))
                shares = counts.to(rows.dtype)
                if options["mode"] == "mean":
                    shares /= shares.sum(-1, keepdim=True).clamp_min(1)
                rows = (shares.unsqueeze(-2) @ rows).squeeze(-2)
        return level.batched(rows)

    def _dropout(self, x: Tensor, *, p: float, training: bool, inplace: bool) -> Tensor:
        if not training or not 0 < p < 1:
            return functional.dropout(x, p, training, inplace)
        step = self._step
        with (level := self._level).outside:
            masks = torch.zeros_like(level.whole(x))
            for mask, place, count in zip(masks.unbind(), step.places, step.counts, strict=True):
                own = mask if count == step.size else mask[: len(mask) * count // step.size]
                if own.is_cpu:
                    own.bernoulli_(1 - p, generator=self._generators[place].cpu)
                else:  # A GPU's dropout is one kernel, which draws other masks than `bernoulli_`.
                    with self._generators[place].as_default():
                        own.copy_(functional.dropout(torch.ones_like(own), p, True, inplace))
            if masks.is_cpu:
                masks.div_(1 - p)
        return x.mul_(level.batched(masks)) if inplace else x * level.batched(masks)

    def _for_each(self, function: Any, arguments: Any, options: Any) -> Any:
        """One call for each client, with its own generators."""
        level, results = self._level, []
        with level.outside:
            given = list(tensors_in((arguments, options)))
            parts = {id(t): level.whole(t).unbind() for t in given if level.is_batched(t)}
            for number, place in enumerate(self._step.places):
                own = {key: each[number] for key, each in parts.items()}
                values, named = replaced((arguments, options), lambda t: own.get(id(t), t))  # noqa: B023
                with self._generators[place].as_default():
                    results.append(result := function(*values, **named))
                if not list(tensors_in(result)) or any(result is t for t in tensors_in(values)):
                    name = getattr(function, "__name__", function)
                    raise RuntimeError(f"it has no rule for {name}, which gives no new tensor")
            stacks = iter(
                [torch.stack(each) for each in zip(*map(tensors_in, results), strict=True)]
            )
        return replaced(results[0], lambda _: level.batched(next(stacks)))
