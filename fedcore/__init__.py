"""Federated learning that embeds in a Python application."""

from fedcore import (
    checkpointing,
    codec,
    compression,
    events,
    executors,
    samplers,
    schedules,
    stopping,
    strategies,
    subscribers,
)
from fedcore.clients import ClientData, LazyClients
from fedcore.context import Context
from fedcore.engine import Federation, Run, RunResult
from fedcore.errors import (
    FedcoreError,
    InvalidReturnType,
    MissingDataParam,
    MissingNetParam,
    MissingTesterSpec,
    MissingTrainerSpec,
    NetTypeMismatch,
)
from fedcore.platform import get_platform, set_platform
from fedcore.results import TestResult, TrainResult
from fedcore.stores import open_run
from fedcore.tasks import FLTask, HuggingFaceFLTask, PyTorchFLTask, federate

__all__ = [
    "ClientData",
    "Context",
    "FLTask",
    "FedcoreError",
    "Federation",
    "HuggingFaceFLTask",
    "InvalidReturnType",
    "LazyClients",
    "MissingDataParam",
    "MissingNetParam",
    "MissingTesterSpec",
    "MissingTrainerSpec",
    "NetTypeMismatch",
    "PyTorchFLTask",
    "Run",
    "RunResult",
    "TestResult",
    "TrainResult",
    "checkpointing",
    "codec",
    "compression",
    "events",
    "executors",
    "federate",
    "get_platform",
    "open_run",
    "samplers",
    "schedules",
    "set_platform",
    "stopping",
    "strategies",
    "subscribers",
]
