"""Finding the adapter for a task's model library."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from torch import nn

from fedcore.context import Context
from fedcore.errors import InvalidInput
from fedcore.ports.task import Framework
from fedcore.weights import Layout, Weights


class _PlainTorch:
    def calling(self, model: nn.Module, context: Context) -> AbstractContextManager[None]:
        return nullcontext()

    def assets(self, model: nn.Module, layout: Layout) -> Mapping[str, bytes]:
        return {}

    def export(self, weights: Weights, assets: Mapping[str, bytes], destination: Path) -> None:
        from safetensors.torch import save_file

        save_file(weights, destination)


@cache
def framework_named(name: str) -> Framework:
    if name == "pytorch":
        return _PlainTorch()
    for entry in entry_points(group="fedcore.frameworks", name=name):
        framework: Framework = entry.load()
        return framework
    raise InvalidInput(
        f"No installed package has a 'fedcore.frameworks' entry point named {name!r}. "
        "Install fedcore with pip rather than putting its folder on the path."
    )
