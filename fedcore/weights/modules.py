"""Finding the tensors of a `torch.nn.Module`, under names that wrappers do not change."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from fedcore.errors import InvalidInput
from fedcore.weights import Layout, Role, Specs, TensorSpec, Weights, is_plain, raw_bytes
from fedcore.weights.torch_private import children, own_tensors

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


def named_tensors(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The live parameters and persistent buffers; tied ones come once for each name."""
    found: list[tuple[str, Tensor]] = []
    _collect(model, prefix, found)
    return iter(found)


def _collect(model: nn.Module, prefix: str, found: list[tuple[str, Tensor]]) -> None:
    model = unwrap(model)
    found += [(prefix + name, each) for name, each in own_tensors(model) if each is not None]
    for name, child in children(model).items():
        if child is not None:
            _collect(child, f"{prefix}{name}.", found)


def layout_of(model: nn.Module, stays_local: Callable[[str], bool] = lambda name: False) -> Layout:
    tensors: Specs = {}
    aliases: dict[str, str] = {}
    first_names: dict[Any, str] = {}
    frozen, any_frozen = xxhash.xxh3_128(), False
    adapted = any(
        "peft_config" in vars(each) or "_peft_config" in vars(each) for each in model.modules()
    )
    for name, tensor in named_tensors(model):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InvalidInput(
                f"The model's tensor {name!r} has no values yet. Load the model's weights, "
                "or run one batch through its lazy layers, before federating it."
            )
        first = first_names.setdefault(_identity(tensor), name)
        role = _role(name, tensor, adapted)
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
    return Layout(tensors, aliases, frozen.hexdigest() if any_frozen else "")


def weights_of(model: nn.Module, layout: Layout) -> Weights:
    """A copy, on the CPU, of the model's federated tensors."""
    live = dict(named_tensors(model))
    return {
        name: live[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name in layout.tensors
    }


def with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A whole copy of the model that has these weights."""
    trained = copy.deepcopy(model)
    live = dict(named_tensors(trained))
    with torch.no_grad():
        for name, tensor in weights.items():
            live[name].copy_(tensor)
    trained.zero_grad(set_to_none=True)
    return trained


def _identity(tensor: Tensor) -> Any:
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _role(name: str, tensor: Tensor, adapted: bool) -> Role | None:
    if isinstance(tensor, nn.Parameter):
        return "parameter" if tensor.requires_grad else None
    # The buffers of a PEFT model's base belong to it, and may hold its quantized weights.
    if not is_plain(tensor) or (adapted and ".modules_to_save." not in name):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "counter"
    # A buffer that starts with an infinity, such as an attention mask, cannot be averaged.
    return "buffer" if tensor.dtype.itemsize == 1 or bool(tensor.isfinite().all()) else None
