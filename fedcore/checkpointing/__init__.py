"""Which rounds' weights to keep. A strategy returns actions, and the engine performs them."""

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
