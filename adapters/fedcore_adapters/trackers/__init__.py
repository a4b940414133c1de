"""Subscribers that keep a run's curves in an experiment tracker, a monitor or a plain file.

Each imports its own library only when it is made.
"""

from fedcore_adapters.trackers.mlflow import MLflow
from fedcore_adapters.trackers.prometheus import Prometheus
from fedcore_adapters.trackers.tables import CSV, JSONLines
from fedcore_adapters.trackers.tensorboard import TensorBoard
from fedcore_adapters.trackers.wandb import WandB

__all__ = ["CSV", "JSONLines", "MLflow", "Prometheus", "TensorBoard", "WandB"]
