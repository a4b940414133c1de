"""Federated learning that embeds in a Python application."""

# Names are imported on first use. Torch takes seconds to load, and the `fedcore` command, which
# lives in this package, must be listening for Ctrl-C by then.

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

_HOMES = {
    "clients": ("ClientData", "LazyClients"),
    "context": ("Context",),
    "engine": ("Federation", "Run", "RunResult"),
    "errors": (
        *("FedcoreError", "InvalidReturnType", "MissingDataParam", "MissingNetParam"),
        *("MissingTesterSpec", "MissingTrainerSpec", "NetTypeMismatch"),
    ),
    "platform": ("get_platform", "set_platform"),
    "results": ("TestResult", "TrainResult"),
    "stores": ("open_run",),
    "tasks": ("FLTask", "HuggingFaceFLTask", "PyTorchFLTask", "federate"),
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelled name.

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = found = getattr(import_module(f"{__name__}.{home}"), name)
                return found
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
