"""The `fedcore.frameworks` entry point for tasks that are marked `.huggingface`."""

from fedcore_adapters.huggingface.calls import calling
from fedcore_adapters.huggingface.export_template import assets
from fedcore_adapters.huggingface.folders import export

__all__ = ["assets", "calling", "export"]
