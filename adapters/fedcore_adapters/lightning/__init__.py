"""A `LightningModule`, federated with its own steps, optimizers and logged metrics.

Importing Lightning sets up its loggers, so this package only uses the one that a model comes from.
"""

from fedcore_adapters.lightning.task import LightningTask

__all__ = ["LightningTask"]
