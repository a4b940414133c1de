"""Dynamic state: what is in a model's `state_dict`, and yet does not fit a fixed layout.

That is a module's extra state, and each buffer that a trainer adds, resizes, or changes from an
infinite start. Clients send it whole, and the round's value is their mean. It is a dict of tensors,
in which extra state that is no tensor lies packed in bytes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedcore import codec
from fedcore.codec import states
from fedcore.errors import InvalidInput
from fedcore.weights import Layout, TensorSpec, Weights, raw_bytes
from fedcore.weights.mapped import copy_on_write
from fedcore.weights.modules import named_layers, named_tensors
from fedcore.work.attributes import same_values
from fedcore.work.copying import copy_of
from fedcore.work.notices import notice

PLACE = -1
"""Its key in `Broadcast.announced`, which no stage has."""
PACKED = ":packed"
_EXTRA = "_extra_state"
_MOST_BYTES = 1 << 30


def with_extra_state(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the layers that have extra state, each with the prefix of its names."""
    usual = nn.Module.get_extra_state
    return [each for each in named_layers(model) if type(each[1]).get_extra_state is not usual]


def extra_state(layers: list[tuple[str, nn.Module]]) -> Weights:
    found: Weights = {}
    for prefix, layer in layers:
        try:
            found |= _as_tensors(prefix + _EXTRA, layer.get_extra_state())
        except InvalidInput as error:
            problem = f"The model's {prefix + _EXTRA!r} is not federated: {error}"
            notice("state-not-federated", problem, prefix)
    return found


def part_of(tensors: Mapping[str, Tensor], layout: Layout) -> Weights:
    """Those of a round's stored tensors that are dynamic state."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if (spec := layout.tensors.get(name)) is None or TensorSpec.of(tensor, spec.role) != spec
    }


def values(dynamic: Mapping[str, Tensor]) -> Iterator[tuple[str, Any]]:
    """Yield the unpacked values, under their names in the model's `state_dict`."""
    for name, tensor in dynamic.items():
        if name.endswith(PACKED):
            parts = codec.decode(bytes(raw_bytes(tensor)), max_bytes=_MOST_BYTES)
            yield name.removesuffix(PACKED), states.unflatten(parts, tensor.device)
        else:
            yield name, tensor


def state_dict(stored: Mapping[str, Tensor], layout: Layout) -> Weights:
    """Return stored weights as the model loads them: with every name of a tied tensor, and with
    extra state unpacked.
    """
    found: Weights = dict(values(stored))
    found |= {alias: found[name].clone() for alias, name in layout.aliases.items() if name in found}
    return {layout.renamed.get(name, name): value for name, value in found.items()}


def stored_form(given: Mapping[str, Any], model: nn.Module, layout: Layout) -> Weights:
    """The inverse of `state_dict`, for weights that a user hands in."""
    own, layers = dict(named_tensors(model)), dict(named_layers(model))
    names = {saved: name for name, saved in layout.renamed.items()} | layout.aliases
    stored: Weights = {}
    for key, value in given.items():
        name = names.get(name := names.get(key, key).replace("_orig_mod.", ""), name)
        spec = layout.tensors.get(name)
        if spec and isinstance(value, Tensor) and value.shape == spec.shape:
            stored[name] = value.detach().to("cpu", spec.torch_dtype).contiguous()
        elif name in own and isinstance(value, Tensor) and same_values(own[name], value):
            continue
        elif _can_hold(layers, name, value):
            stored |= _as_tensors(name, value)
        else:
            why = "has another shape" if spec else "is frozen" if name in own else "is unknown"
            raise InvalidInput(
                f"The weights do not fit the federation's model, where {key!r} {why}. "
                "Build the federation with the model that they are of."
            )
    if lacking := [n for n, s in layout.tensors.items() if n not in stored and s.role != "local"]:
        raise InvalidInput(f"The weights lack {lacking[0]!r}. Pass the model's whole state_dict.")
    return stored


def load(model: nn.Module, dynamic: Mapping[str, Tensor]) -> None:
    layers = dict(named_layers(model))
    for name, value in values({name: tensor.clone() for name, tensor in dynamic.items()}):
        layer, key = _place(layers, name)
        if key == _EXTRA:
            layer.set_extra_state(value)
        else:
            like = getattr(layer, key, None)
            like = like if isinstance(like, Tensor) else next(model.parameters(), value)
            vars(layer).pop(key, None)
            layer.register_buffer(key, value.to(like.device))


def with_weights(model: nn.Module, weights: Mapping[str, Tensor], layout: Layout) -> nn.Module:
    """A whole copy of the model that has a round's stored tensors."""
    mapped = copy_on_write(weights)
    trained, dynamic = copy_of(model), part_of(weights, layout)
    live = dict(named_tensors(trained))
    with torch.no_grad():
        for name in weights.keys() - dynamic.keys():
            own = live[name]
            if name in mapped and type(own) is nn.Parameter and own.is_cpu and own.is_contiguous():
                own.data = mapped[name]
            else:
                own.copy_(weights[name])
    load(trained, dynamic)
    trained.zero_grad(set_to_none=True)
    return trained


class DynamicMean:
    """Floats are averaged and integers take their maximum, as in the weights. All else, and every
    shape, must be the same at all clients: no one client can reshape the others' model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weight = 0.0
        self._means: dict[str, Any] = {}
        self._disputed: set[str] = set()

    def add(self, sent: bytes | None, weight: float) -> None:
        try:
            given = dict(values(codec.decode(sent, max_bytes=_MOST_BYTES))) if sent else {}
        except (InvalidInput, RecursionError):
            given = {}
        if self._weight:
            self._disputed |= given.keys() ^ self._means.keys()
        for name, value in given.items():
            try:
                earlier = self._means.get(name, value)
                self._means[name] = _merged(earlier, value, weight / (self._weight + weight))
            except (ValueError, RuntimeError):
                self._disputed.add(name)
        self._weight += weight

    def result(self, before: Weights, layout: Layout) -> tuple[Weights, list[str]]:
        """The new state, and the names that keep their old value since the clients disagree."""
        if not (before or self._means or self._disputed):
            return {}, []
        layers = dict(named_layers(self._model))
        self._disputed |= {n for n, v in self._means.items() if not _can_hold(layers, n, v)}
        after: Weights = {}
        for name, value in values(before):
            if name in self._disputed or not (name in self._means or name in layout.tensors):
                after |= _as_tensors(name, value)
        for name in sorted(self._means.keys() - self._disputed):
            after |= _as_tensors(name, self._means[name])
        return after, sorted(self._disputed)


def _as_tensors(name: str, value: Any) -> Weights:
    if isinstance(value, Tensor):
        return {name: value.detach().to("cpu", copy=True)}
    packed = bytearray(states.pack(value, exact=True))
    return {name + PACKED: torch.frombuffer(packed, dtype=torch.uint8)}


def _place(layers: Mapping[str, nn.Module], name: str) -> tuple[nn.Module, str]:
    key = name.rpartition(".")[2]
    return layers[name.removesuffix(key)], key


def _can_hold(layers: Mapping[str, nn.Module], name: str, value: Any) -> bool:
    try:
        layer, key = _place(layers, name)
    except KeyError:
        return False
    if key == _EXTRA:
        return type(layer).set_extra_state is not nn.Module.set_extra_state
    held = getattr(layer, key, None)
    free = isinstance(held, Tensor | None) and not isinstance(held, nn.Parameter)
    return bool(key) and free and isinstance(value, Tensor)


def _merged(mean: Any, value: Any, share: float) -> Any:
    if type(mean) is not type(value):
        raise ValueError
    if isinstance(value, Tensor):
        if (mean.shape, mean.dtype) != (value.shape, value.dtype):
            raise ValueError
        if not (value.is_floating_point() or value.is_complex()):
            return mean.where(mean > value, value)
        wide = TensorSpec.of(value).widened().torch_dtype
        mixed = mean.to(wide) * (1 - share) + value.to(wide) * share
        mixed = mean.where(mean == value, mixed.to(value.dtype))
        if mixed.isnan().any():
            raise ValueError
        return mixed
    if hasattr(value, "__array_interface__"):
        merged = _merged(torch.as_tensor(mean), torch.as_tensor(value), share).numpy()
        return merged[()] if value.shape == () else merged
    if isinstance(value, float):
        return mean if mean == value else mean * (1 - share) + value * share
    if isinstance(value, int):
        return max(mean, value)
    if isinstance(value, dict) and mean.keys() == value.keys():
        mean.update([(key, _merged(mean[key], item, share)) for key, item in value.items()])
        return mean
    if type(value) in (list, tuple):
        return type(value)(_merged(*pair, share) for pair in zip(mean, value, strict=True))
    if mean != value:
        raise ValueError
    return mean
