"""The `fedcore.frameworks` entry point, which the engine calls for HuggingFace models."""

from fedcore_adapters.huggingface.calls import calling
from fedcore_adapters.huggingface.export_template import assets
from fedcore_adapters.huggingface.folders import export

__all__ = ["assets", "calling", "export"]
