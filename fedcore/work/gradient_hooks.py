"""Hooks on a parameter's gradient, which torch drops when it copies or pickles the parameter."""

import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
from torch import Tensor, nn

from fedcore.weights import torch_private
from fedcore.work.failures import is_library

Hook = tuple[str, Callable[..., Any]]
"""The method that registers it, and the function."""

_KINDS = ("register_hook", "register_post_accumulate_grad_hook")


def travelling(parameter: Tensor) -> list[Hook]:
    return [each for each in _hooks(parameter) if _can_travel(each[1])]


def left_behind(model: nn.Module) -> list[str]:
    """The parameters that have a hook which their copies will lack."""
    named = model.named_parameters()
    return [name for name, p in named if not all(_can_travel(hook) for _, hook in _hooks(p))]


def register(parameter: Tensor, hooks: Iterable[Hook]) -> None:
    for kind, hook in hooks if parameter.requires_grad else ():
        getattr(parameter, kind)(hook)


def _hooks(parameter: Tensor) -> Iterator[Hook]:
    for kind, hooks in zip(_KINDS, torch_private.tensor_hooks(parameter), strict=False):
        yield from ((kind, hook) for hook in (hooks or {}).values())


def _can_travel(hook: Callable[..., Any]) -> bool:
    """A library's hook, such as a tracker's, needs what that library has set up in the host."""
    if inspect.isfunction(hook) and is_library(hook.__code__.co_filename):
        return False
    trial = cloudpickle.Pickler(io.BytesIO())
    trial.persistent_id = lambda value: 0 if isinstance(value, Tensor | nn.Module) else None
    try:
        trial.dump(hook)
    except Exception:
        return False
    return True
