"""A user's `BlockTask`, which gives each client's own weights, as a `GroupTrainer`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from msgspec import Struct
from torch import nn

from fedcore.clients import ClientData
from fedcore.ports.groups import BlockPart, GroupTrainer
from fedcore.ports.task import BlockTask, Task, together_of
from fedcore.results import TrainResult
from fedcore.weights import Weights
from fedcore.weights.devices import in_float64
from fedcore.weights.modules import named_tensors


def grouping_of(task: Task) -> GroupTrainer | None:
    own: GroupTrainer | None = getattr(task, "grouping", None)
    return _TrainsTogether(cast(BlockTask, task)) if not own and together_of(task) > 1 else own


class _TrainsTogether(Struct, frozen=True):
    task: BlockTask

    def block_size(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        cohort: int,
        config: Mapping[str, Any],
    ) -> int:
        return self.task.together

    def train_block(
        self,
        model: nn.Module,
        start: Weights,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
        proximal: float,
    ) -> Iterator[BlockPart]:
        trained: Sequence[tuple[TrainResult, Weights] | None] = [None] * len(clients)
        if not proximal:
            for name, tensor in named_tensors(model):
                if name in start:
                    tensor.data.copy_(start[name])
            trained = self.task.train_together(model, clients, seeds, config)
        shapes = {name: tensor.shape for name, tensor in start.items()}
        for place, each in enumerate(trained):
            if each is not None and {name: t.shape for name, t in each[1].items()} == shapes:
                yield BlockPart([place], "", _OneClient([each[0]], each[1], start))
            else:
                yield BlockPart([place], "")


class _OneClient(Struct, frozen=True):
    results: list[TrainResult]
    weights: Weights
    start: Weights

    def norms(self) -> list[float]:
        before = (self.start[name] for name in self.weights)
        changes = map(torch.sub, in_float64(self.weights.values()), in_float64(before))
        return [math.hypot(*(float(change.norm()) for change in changes))]

    def total(self, into: Weights) -> Weights:
        for name, total in into.items():
            total.copy_(self.weights[name]).sub_(self.start[name]).mul_(
                self.results[0].examples or 0
            )
        return {name: tensor for name, tensor in self.weights.items() if name not in into}

    def trained(self, number: int, into: Weights) -> None:
        for name, tensor in self.weights.items():
            into[name].copy_(tensor)
