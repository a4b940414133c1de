"""One safe, versioned format for named tensors: updates, checkpoints and the wire."""

from fedcore.codec.reader import MAX_BYTES, decode, read
from fedcore.codec.writer import encode, write

__all__ = ["MAX_BYTES", "decode", "encode", "read", "write"]
