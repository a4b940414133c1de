"""Lossy stages that shrink uploads, for `Federation(compression=...)`.

They touch parameters only: buffers and a strategy's extras travel exactly, as do downloads and
checkpoints. They run on the device that holds the update. The server checks what it decodes, and
logs a malformed upload as `UpdateRejected`. They cannot be combined with secure aggregation.
"""

from fedcore.compression.half import Half
from fedcore.compression.quantize import Quantize
from fedcore.compression.topk import TopK

__all__ = ["Half", "Quantize", "TopK"]
