"""Federating a `LightningModule` with its own steps, optimizers and logged metrics."""

from fedcore_adapters.lightning.task import LightningTask

__all__ = ["LightningTask"]
