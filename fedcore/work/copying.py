"""Copying a model, with what `copy.deepcopy` would lose or would leave tied to the original."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fedcore.weights import is_plain, torch_private
from fedcore.weights.devices import has_streams
from fedcore.work import gradient_hooks

Copies = dict[int, Any]
"""The copy of each part of the model, by the id of the original."""


def copy_of(model: nn.Module) -> nn.Module:
    held = [value for layer in model.modules() for value in vars(layer).values()]
    held += [item for value in held if isinstance(value, list) for item in value]
    # A pruned or parametrized layer may keep a computed tensor, which `deepcopy` refuses.
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    copies: Copies = {id(tensor): tensor.detach().clone() for tensor in computed}
    for base in filter(_may_share, model.parameters()):
        copies[id(base)] = nn.Parameter(torch_private.lazy_clone(base.data), requires_grad=False)
    copied = copy.deepcopy(model, copies)
    for layer in filter(parametrize.is_parametrized, copied.modules()):
        # It shares a class with the original, which removing a parametrization would change.
        layer.__class__ = type(type(layer).__name__, type(layer).__bases__, {**vars(type(layer))})
    for container, key in [place for layer in copied.modules() for place in _functions(layer)]:
        container[key] = _for_copy(container[key], copies)
    for parameter in model.parameters():
        if hooks := gradient_hooks.travelling(parameter):
            moved = [(kind, _for_copy(hook, copies)) for kind, hook in hooks]
            gradient_hooks.register(copies[id(parameter)], moved)
    return copied


def _may_share(parameter: nn.Parameter) -> bool:
    """Whether it is part of a frozen base on a GPU, which may not have room for two.

    Only where there is one card: at a write, torch puts the copy on the thread's current card,
    whichever the tensor is on.
    """
    return (
        type(parameter) is nn.Parameter
        and not parameter.requires_grad
        and has_streams(parameter.device)
        and torch.get_device_module(parameter.device).device_count() == 1
        and is_plain(parameter)
        and parameter.is_contiguous()
        and parameter.nbytes == parameter.untyped_storage().nbytes()
    )


def _functions(layer: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Where the layer keeps one: as an attribute, or in a list or dict, as its hooks are."""
    for container in (vars(layer), *vars(layer).values()):
        if isinstance(container, dict | list):
            items = container.items() if isinstance(container, dict) else enumerate(container)
            yield from (
                (container, k) for k, v in items if isinstance(v, FunctionType | MethodType)
            )


def _for_copy(value: Any, copies: Copies) -> Any:
    """A function such as `lambda x: self.norm(x)` would go on using the original's layer."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        parts = _for_copy(value.__func__, copies), _for_copy(value.__self__, copies)
        unchanged = parts[0] is value.__func__ and parts[1] is value.__self__
        return value if unchanged else MethodType(*parts)
    if isinstance(value, FunctionType):
        copies[id(value)] = value  # It may refer to itself.
        copies[id(value)] = _rebuilt(value, lambda used: _for_copy(used, copies))
        return copies[id(value)]
    return value


def _rebuilt(function: FunctionType, replace: Callable[[Any], Any]) -> FunctionType:
    """With its variables replaced. Those that stay are still shared with the original."""
    cells, defaults = [*(function.__closure__ or ())], [*(function.__defaults__ or ())]
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    replaced: dict[str, Any] = {}
    changed = False
    for place, cell in enumerate(cells):
        with suppress(ValueError):  # The variable is not assigned yet.
            if (new := replace(cell.cell_contents)) is not cell.cell_contents:
                cells[place], changed = CellType(new), True
    for place, old in enumerate(defaults):
        if (new := replace(old)) is not old:
            defaults[place], changed = new, True
    for name, old in named.items():
        if isinstance(old, nn.Module | Tensor) and (new := replace(old)) is not old:
            replaced[name], changed = new, True
    if not changed:
        return function
    scope = function.__globals__ | replaced if replaced else function.__globals__
    rebuilt = FunctionType(function.__code__, scope, None, tuple(defaults), tuple(cells))
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    vars(rebuilt).update(vars(function))
    return rebuilt
