"""Strategies that choose which rounds' weights to keep, for `checkpointing=` and `snapshots=`.

Combine them with `|`, as in `KeepLastN(2) | KeepBest("loss")`. A checkpoint is always lossless, and
is saved before any other is deleted.
"""

from fedcore.checkpointing.keep import KeepBest, KeepEvery, KeepLastN
from fedcore.checkpointing.strategy import CheckpointingStrategy, ComposedCheckpointingStrategy
from fedcore.ports.policy import Delete, Save

__all__ = [
    "CheckpointingStrategy",
    "ComposedCheckpointingStrategy",
    "Delete",
    "KeepBest",
    "KeepEvery",
    "KeepLastN",
    "Save",
]
