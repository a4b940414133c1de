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
from fedcore.weights import Layout, Weights, apart

PLAIN = "pytorch"


class _PlainTorch:
    def calling(self, model: nn.Module, context: Context) -> AbstractContextManager[None]:
        return nullcontext()

    def assets(self, model: nn.Module, layout: Layout) -> Mapping[str, bytes]:
        return {}

    def export(self, weights: Weights, assets: Mapping[str, bytes], destination: Path) -> None:
        """Write one safetensors file, whole or not at all. `assets` are its metadata, in UTF-8."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        metadata = {"format": "pt"} | {key: text.decode() for key, text in assets.items()}
        partial = destination.with_name(f".{destination.name}.partial")
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            save_file(apart(weights), partial, metadata)
            partial.replace(destination)
        except (OSError, SafetensorError) as error:
            if partial.exists():
                partial.unlink()
            raise InvalidInput(
                f"{destination} cannot be written: {error}. Choose another place."
            ) from None


@cache
def framework_named(name: str) -> Framework:
    if name == PLAIN:
        return _PlainTorch()
    for entry in entry_points(group="fedcore.frameworks", name=name):
        framework: Framework = entry.load()
        return framework
    raise InvalidInput(
        f"No installed package has a 'fedcore.frameworks' entry point named {name!r}. "
        "Install fedcore with pip rather than putting its folder on the path."
    )
