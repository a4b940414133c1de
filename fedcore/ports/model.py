"""How a task takes a model that the engine cannot hold as it is, such as an estimator."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct
from torch import nn

from fedcore.clients import ClientData
from fedcore.ports.task import Task


class ModelHolder(nn.Module):
    """Another library's model, with its numbers as this module's parameters and buffers."""

    def held(self) -> Any:
        """Build a new model of that library, with this module's numbers."""
        raise NotImplementedError

    def hold(self, model: Any) -> None:
        """Take the numbers of such a model, or raise `InvalidInput` if they do not fit."""
        raise NotImplementedError


def as_given(module: nn.Module) -> Any:
    """Give the model in the form in which its user handed it in."""
    return module.held() if isinstance(module, ModelHolder) else module


class Binding(Struct, frozen=True):
    """A task, a model and clients in the forms that the engine runs."""

    task: Task
    model: nn.Module
    clients: Mapping[Any, ClientData] | None


@runtime_checkable
class BindsModel(Protocol):
    """A task that must see the model, and perhaps the data, before a run."""

    def bind(self, model: Any, clients: Mapping[Any, ClientData] | None, seed: int) -> Binding:
        """Convert the model, and perhaps the data, to what the engine runs.

        It must change nothing that it is given. `clients` is None unless all their data is on this
        machine, and loads the data on each access unless it is a dict. `seed` is the federation's.
        """
