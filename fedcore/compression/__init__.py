"""Lossy uploads, for `Federation(compression=...)`. Downloads and checkpoints stay exact."""

from fedcore.compression.half import Half
from fedcore.compression.quantize import Quantize
from fedcore.compression.topk import TopK

__all__ = ["Half", "Quantize", "TopK"]
