"""Optional strategies and stages for HuggingFace models."""

from fedcore.training import float32_matmuls
from fedcore_adapters.huggingface.lora import FedLoRA
from fedcore_adapters.huggingface.stages import KeepOptimizer, LearningRateScope

__all__ = ["FedLoRA", "KeepOptimizer", "LearningRateScope", "float32_matmuls"]
