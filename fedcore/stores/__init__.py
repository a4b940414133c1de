"""A run's memory: the event log, the saved states and the checkpoints."""

from fedcore.stores.store import Store, open_run
from fedcore.stores.verify import verify

__all__ = ["Store", "open_run", "verify"]
