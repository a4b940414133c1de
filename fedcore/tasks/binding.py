"""Turning a task and a model, as users have them, into those that the engine runs.

The engine knows only torch modules. A task that takes another kind of model, such as arrays or an
estimator, `bind`s it: it gives the engine a module that holds the model's weights.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fedcore.clients import ClientData
from fedcore.errors import InvalidInput
from fedcore.ports.model import Binding, BindsModel
from fedcore.settings.signatures import signature_of
from fedcore.tasks.signature import name_of
from fedcore.tasks.task import FLTask
from fedcore.weights.modules import without_parallelism
from fedcore.work.locks import GLOBAL_GENERATORS
from fedcore.work.seeding import borrowed_globals, seed_globals


def bind(
    task: Any, model: Any, clients: Mapping[Any, ClientData] | None = None, seed: int = 0
) -> Binding:
    """Turn a task, a model and clients, as `Federation` takes them, into those that the engine
    runs.

    `task` may be a trainer alone, and `model` a class or a function that builds the model from
    `seed`.
    """
    if isinstance(task, type):
        raise InvalidInput(f"task= takes an instance, not a class. Call it: {task.__name__}(...).")
    if callable(task) and not hasattr(task, "check") and not isinstance(task, nn.Module):
        task = FLTask(task)
    if not all(hasattr(task, method) for method in ("check", "train")):
        raise InvalidInput(
            f"task= cannot be a {type(task).__name__}. Pass, say, FLTask(train, test)."
        )
    if inspect.isroutine(model) or isinstance(model, type | functools.partial):
        model = _built(model, seed)
    if isinstance(model, nn.Module):
        model = without_parallelism(model)
    if isinstance(task, BindsModel):
        return task.bind(model, clients, seed)
    if not isinstance(model, nn.Module):
        raise InvalidInput(
            f"{type(task).__name__} trains a torch.nn.Module, but the model is a "
            f"{type(model).__name__}. For arrays pass task=FLTask(train), and for an estimator "
            "task=fedcore_adapters.sklearn.SklearnTask()."
        )
    return Binding(task, model, clients)


def _built(build: Callable[[], Any], seed: int) -> Any:
    """The same for the same seed, and without a trace in the host's generators."""
    title = f"{name_of(build)}()"
    try:
        signature_of(build).bind()
    except TypeError as error:
        raise InvalidInput(
            f"model= cannot call {title}: {error}. Pass the model itself, or a function without "
            f"arguments, such as lambda: {name_of(build)}(...)."
        ) from None
    cpu = torch.device("cpu")
    with GLOBAL_GENERATORS, borrowed_globals(torch.get_num_threads(), cpu):
        seed_globals(seed % 2**32, cpu)
        if (model := build()) is None:
            raise InvalidInput(f"{title} returned None. Return the model that it builds.")
    return model
