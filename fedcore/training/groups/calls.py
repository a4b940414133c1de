"""The model's torch calls in one step of a group, with the clients' tensors in place of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedcore.training.groups.factored import FactoredEmbedding, FactoredLinear, FactoredTensor
from fedcore.training.groups.rows import ClientGenerators, GroupStep
from fedcore.training.groups.usage import kind_of_call, replaced, tensors_in
from fedcore.weights.torch_private import VmapLevel


class GroupCalls(TorchFunctionMode):
    """Make and enter it inside `vmap`. The tables are by the `id` of the model's tensor."""

    def __init__(
        self,
        step: GroupStep,
        stacked: Mapping[int, Tensor],
        factored: Mapping[int, FactoredTensor],
        generators: Sequence[ClientGenerators],
        one_by_one: set[Any],
        *,
        trial: bool,
    ) -> None:
        """In a `trial`, a function that `vmap` cannot run is added to `one_by_one`."""
        super().__init__()
        self._level = level = VmapLevel(len(step.places))
        self._step = step
        self._stacked = {key: level.batched(tensor) for key, tensor in stacked.items()}
        self._factored = factored
        self._generators = generators
        self._one_by_one = one_by_one
        self._trial = trial

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments = replaced(arguments, self._own)
        options = replaced(options, self._own) if options else {}
        if kind_of_call(function, arguments, options) and id(arguments[1]) in self._factored:
            layer = self._factored[id(arguments[1])]
            if isinstance(layer, FactoredLinear):
                return self._linear(layer, *arguments, **options)
            assert isinstance(layer, FactoredEmbedding)
            return self._embedding(layer, arguments[0], options)
        if function is functional.dropout:
            return self._dropout(*arguments, **options)
        if function is functional.cross_entropy and _is_plain_mean(*arguments, **options):
            return self._cross_entropy(*arguments, options["ignore_index"])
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
        self, layer: FactoredLinear, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        with (level := self._level):
            bias = None if bias is None else level.whole(bias)
            outputs = layer(self._step, level.whole(x), weight, bias)
        return level.batched(outputs)

    def _embedding(self, layer: FactoredEmbedding, ids: Tensor, options: Any) -> Tensor:
        padding = options["padding_idx"]
        with (level := self._level):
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
        with (level := self._level):
            masks = torch.empty_like(level.whole(x))
            for mask, place in zip(masks.unbind(), self._step.places, strict=True):
                mask.bernoulli_(1 - p, generator=self._generators[place].on_device)
            masks.div_(1 - p)
        return x.mul_(level.batched(masks)) if inplace else x * level.batched(masks)

    def _cross_entropy(self, scores: Tensor, classes: Tensor, ignored: int) -> Tensor:
        """`vmap` has this only as a chain of calls in Python."""
        with (level := self._level):
            scores, classes = level.whole(scores), level.whole(classes)
            rows = functional.cross_entropy(
                scores.flatten(0, 1), classes.flatten(), ignore_index=ignored, reduction="none"
            )
            losses = rows.view(classes.shape).sum(1) / (classes != ignored).sum(1)
        return level.batched(losses)

    def _for_each(self, function: Any, arguments: Any, options: Any) -> Any:
        """One call for each client, with its own generators."""
        level, results = self._level, []
        with level:
            given = list(tensors_in((arguments, options)))
            parts = {id(t): level.whole(t).unbind() for t in given if level.is_batched(t)}
            for number, place in enumerate(self._step.places):
                own = {key: each[number] for key, each in parts.items()}
                values, named = replaced((arguments, options), lambda t: own.get(id(t), t))  # noqa: B023
                with self._generators[place].as_default():
                    results.append(result := function(*values, **named))
                if not list(tensors_in(result)) or any(result is t for t in tensors_in(values)):
                    name = getattr(function, "__name__", function)
                    raise RuntimeError(f"{name} works in place, or gives no tensor")
            stacks = iter(
                [torch.stack(each) for each in zip(*map(tensors_in, results), strict=True)]
            )
        return replaced(results[0], lambda _: level.batched(next(stacks)))


def _is_plain_mean(scores: Tensor, classes: Tensor, **options: Any) -> bool:
    others = (options[name] for name in ("weight", "size_average", "reduce"))
    return (
        (scores.ndim, classes.ndim, classes.dtype) == (2, 1, torch.int64)
        and (options["reduction"], options["label_smoothing"]) == ("mean", 0)
        and all(each is None for each in others)
    )
