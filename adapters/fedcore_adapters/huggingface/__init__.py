"""HuggingFace models and trainers. Tasks marked `.huggingface` use this without importing it."""

from fedcore_adapters.huggingface.continuity import KeepOptimizer, LearningRateScope
from fedcore_adapters.huggingface.lora import FedLoRA
from fedcore_adapters.huggingface.matmuls import float32_matmuls

__all__ = ["FedLoRA", "KeepOptimizer", "LearningRateScope", "float32_matmuls"]
