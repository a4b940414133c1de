"""Finding the tensors of a `torch.nn.Module`, under names that wrappers do not change."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from fedcore.errors import InvalidInput
from fedcore.settings.checks import did_you_mean
from fedcore.weights import Layout, Role, Specs, TensorSpec, Weights, is_plain, raw_bytes
from fedcore.weights.torch_private import address_of, children, has_state_dict_hooks, own_tensors

__all__ = ["layout_of", "named_tensors", "unwrap", "without_parallelism"]

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def without_parallelism(model: nn.Module) -> nn.Module:
    """The model without DDP or `DataParallel`, whose process groups cannot follow it."""
    inner = children(model).get("_orig_mod", model)
    return without_parallelism(inner.module) if isinstance(inner, _PARALLEL) else model


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside any DDP, `DataParallel` and `torch.compile` wrappers."""
    inner = model.module if isinstance(model, _PARALLEL) else children(model).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Return the model's own parameters and persistent buffers, with their names. A tied tensor
    comes once for each name.
    """
    found: list[tuple[str, Tensor]] = []
    _collect(model, "", found)
    return iter(found)


def _collect(model: nn.Module, prefix: str, found: list[tuple[str, Tensor]]) -> None:
    model = unwrap(model)
    found += [(prefix + name, each) for name, each in own_tensors(model) if each is not None]
    for name, child in children(model).items():
        if child is not None:
            _collect(child, f"{prefix}{name}.", found)


def named_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module, after the prefix of its tensors' names."""
    yield prefix, (model := unwrap(model))
    for name, child in children(model).items():
        if child is not None:
            yield from named_layers(child, f"{prefix}{name}.")


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, which may hold wildcards, names this tensor or a layer around it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def layout_of(
    model: nn.Module,
    stays_local: Callable[[str], bool] = lambda name: False,
    also_federate: Sequence[str] = (),
    *,
    within: Collection[str] | None = None,
) -> Layout:
    """Work out how each of the model's tensors is federated.

    Args:
        model: The model, which may be wrapped.
        stays_local: Says whether the tensor of this name stays with each client.
        also_federate: Patterns of frozen tensors that are to travel.
        within: The tensors of a layout to agree with. If it is given, a tensor that is not
            trainable travels only if it is named there.
    """
    tensors: Specs = {}
    aliases: dict[str, str] = {}
    first_names: dict[Any, str] = {}
    frozen, any_frozen = xxhash.xxh3_128(), False
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise InvalidInput(
            "The model holds TorchScript, whose copies cannot be trained. Federate the module as "
            "it was before torch.jit.script or trace, and script the result."
        )
    live, base = list(named_tensors(model)), _base_layers(model)
    for name, tensor in live:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InvalidInput(
                f"The model's tensor {name!r} has no values yet. Load the model's weights, "
                "or run one batch through its lazy layers, before federating it."
            )
    asked = {_identity(t) for pattern in also_federate for t in _matching(live, pattern)}
    for name, tensor in live:
        first = first_names.setdefault(identity := _identity(tensor), name)
        of_base = name.removesuffix(name.rpartition(".")[2]) in base
        role = _role(tensor, asked=identity in asked, of_base=of_base)
        if within is not None and name not in within and not tensor.requires_grad:
            role = None
        if first != name:
            if first in tensors:
                aliases[name] = first
        elif role is not None:
            tensors[name] = TensorSpec.of(tensor, "local" if stays_local(name) else role)
        elif is_plain(tensor):
            frozen.update(raw_bytes(tensor))
            any_frozen = True
    if all(spec.role == "local" for spec in tensors.values()):
        raise InvalidInput(
            "The model has nothing to federate: all its tensors are frozen or local. "
            "Set requires_grad=True on the parameters to train."
        )
    return Layout(tensors, aliases, frozen.hexdigest() if any_frozen else "", _renamed(model, live))


def weights_of(model: nn.Module, layout: Layout) -> Weights:
    """A copy, on the CPU, of the model's federated tensors."""
    live = dict(named_tensors(model))
    return {
        name: live[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name in layout.tensors
    }


def _renamed(model: nn.Module, live: list[tuple[str, Tensor]]) -> dict[str, str]:
    """Wrappers such as that of activation checkpointing leave their own names out."""
    if not any(map(has_state_dict_hooks, model.modules())):
        return {}
    saved = unwrap(model).state_dict(keep_vars=True)
    saved = {key.replace("_orig_mod.", ""): value for key, value in saved.items()}
    others, names = defaultdict(list), dict(live)
    for key in reversed(saved):
        if key not in names:
            others[id(saved[key])].append(key)
    return {n: others[id(t)].pop() for n, t in live if n not in saved and others[id(t)]}


def _identity(tensor: Tensor) -> Any:
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, address_of(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _matching(live: list[tuple[str, Tensor]], pattern: str) -> list[Tensor]:
    if found := [tensor for name, tensor in live if matches(name, pattern) and is_plain(tensor)]:
        return found
    layers = {name.rpartition(".")[0] or name for name, _ in live}
    raise InvalidInput(
        f"also_federate names {pattern!r}, but the model has no such layer, parameter or "
        f"persistent buffer.{did_you_mean(pattern, layers)}"
    )


def _base_layers(model: nn.Module) -> set[str]:
    """The prefixes of a PEFT model's layers whose buffers belong to its base, and may hold its
    quantized weights. A norm's running statistics do not, since training moves them."""
    layers = list(named_layers(model))
    if not any({"peft_config", "_peft_config"} & vars(layer).keys() for _, layer in layers):
        return set()
    return {
        prefix
        for prefix, layer in layers
        if ".modules_to_save." not in prefix and not vars(layer).get("track_running_stats")
    }


def _role(tensor: Tensor, *, asked: bool, of_base: bool) -> Role | None:
    if isinstance(tensor, nn.Parameter) and (tensor.requires_grad or not asked):
        return "parameter" if tensor.requires_grad else None
    if not is_plain(tensor) or (of_base and not asked):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "counter"
    # A difference from an infinity means nothing, so such a buffer travels as dynamic state.
    if tensor.dtype.itemsize > 1 and not tensor.isfinite().all():
        return None
    return "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
