"""An optimizer that the user made over their own model, for a trainer that gets a copy of it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedcore.errors import InvalidTask
from fedcore.settings.signatures import signature_of
from fedcore.weights.modules import named_tensors


class OptimizerSpec(Struct, frozen=True):
    """Its class and settings. The groups have their parameters by name."""

    kind: type[Optimizer]
    defaults: dict[str, Any]
    groups: list[dict[str, Any]]

    def build(self, model: nn.Module) -> Optimizer:
        live = dict(named_tensors(model))
        groups = [group | {"params": [live[n] for n in group["params"]]} for group in self.groups]
        return self.kind(groups, **self.defaults)


def with_specs(arguments: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """A function's arguments, with a spec in place of each optimizer over the model."""
    return {key: _portable(key, value, model) for key, value in arguments.items()}


def _portable(key: str, value: Any, model: nn.Module) -> Any:
    optimizer = value.optimizer if isinstance(value, LRScheduler) else value
    if not isinstance(optimizer, Optimizer):
        return value
    names = {id(tensor): name for name, tensor in named_tensors(model)}
    known = [id(p) in names for group in optimizer.param_groups for p in group["params"]]
    if not any(known):
        return value
    if value is not optimizer:
        raise InvalidTask(
            f"{key!r} is a scheduler, which cannot follow its optimizer to the clients. Make both "
            "inside the trainer, or give the rate by round: config=lambda round: {'lr': ...}."
        )
    if not all(known):
        raise InvalidTask(
            f"{key!r} also optimizes parameters outside the model, which would not be federated. "
            "Put all of them in one module, such as an nn.ModuleDict."
        )
    accepted = signature_of(type(optimizer)).parameters
    return OptimizerSpec(
        type(optimizer),
        {name: default for name, default in optimizer.defaults.items() if name in accepted},
        [g | {"params": [names[id(p)] for p in g["params"]]} for g in optimizer.param_groups],
    )
