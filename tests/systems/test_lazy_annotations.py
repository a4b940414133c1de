"""From Python 3.14 on, an annotation may name what only a type checker imports."""

import sys
from typing import TYPE_CHECKING

import pytest
from torch.utils.data import DataLoader

from fedcore import FLTask, TrainResult, executors, federate
from fedcore.harness.arguments import call
from tests import small

if TYPE_CHECKING:
    from torch import device as Device
    from torch import nn
    from torch.utils.data import Dataset

    from fedcore import Context

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")


@pytest.mark.parametrize("executor", [executors.InProcess(), executors.Processes(1)])
def test_marked_and_plain_functions_and_a_models_builder(executor):
    def step(model: nn.Module, batches: DataLoader, *, lr: float = 0.1) -> float:
        return small.sgd(model, batches, lr)

    @federate.trainer.pytorch
    def marked(c: Context, b: DataLoader, a: nn.Module | None) -> TrainResult:
        return TrainResult(loss=step(a, b, lr=0.1 / c.round))

    def plain(a: nn.Module, b: DataLoader | None, c: Context, device: Device) -> float:
        return step(a, b, lr=0.1 / c.round)

    def bare(model, loader, context):
        return small.sgd(model, loader, 0.1 / context.round)

    def test(model: nn.Module, data: Dataset) -> float:
        return model(data.tensors[0]).square().mean().item()

    def build() -> nn.Module:
        return small.net()

    results = [
        small.federation(task=FLTask(each, test), model=build, rounds=2, executor=executor).run()
        for each in (bare, marked, plain)
    ]
    assert len({each.weights_sha256 for each in results}) == 1


def test_a_function_that_an_experiment_names():
    def build(width: int, device: Device | None = None) -> nn.Module:
        return width

    assert call(build, {"width": 3}) == 3
