"""Finding the Lightning that a model uses: `lightning` or `pytorch_lightning`.

The classes of the two do not mix, and importing either sets up its loggers. So this package imports
only the one that the model comes from.
"""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fedcore.errors import InvalidInput

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TALKATIVE = (
    *(
        f"{name}.utilities.rank_zero"
        for name in (*_PACKAGES, "lightning.fabric", "lightning_fabric")
    ),
    *(f"{name}.accelerators.cuda" for name in _PACKAGES),
)


def library_of(model: Any) -> Any:
    for base in type(model).__mro__:
        for package in _PACKAGES:
            if base.__name__ == "LightningModule" and base.__module__.startswith(package):
                return import_module(package)
    raise InvalidInput(
        f"LightningTask trains a LightningModule, but the model is a {type(model).__name__}. "
        "For any other module, pass task=FLTask(train) or task=LocalSGD(...)."
    )


@cache
def extended(base: type, ours: type) -> Any:
    """Our class as a subclass of one of the library's."""
    return type(ours.__name__, (ours, base), {})


def overrides(value: Any, base: type, hook: str) -> bool:
    return hook in vars(value) or getattr(type(value), hook) is not getattr(base, hook)


@contextmanager
def as_guest(library: Any) -> Iterator[None]:
    """Drop what a `Trainer` says as it starts and stops, and put back what it sets."""
    thread = threading.get_ident()

    def matters(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.WARNING

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _TALKATIVE):
            logger.addFilter(matters)
            stack.callback(logger.removeFilter, matters)
        stack.enter_context(warnings.catch_warnings())
        hints = import_module(f"{library.__name__}.utilities.warnings").PossibleUserWarning
        warnings.simplefilter("ignore", hints)
        for category in (DeprecationWarning, FutureWarning):  # Lightning's own use of torch.
            warnings.filterwarnings("ignore", category=category, module="(pytorch_)?lightning")
        stack.enter_context(_torch_flags())
        yield


@contextmanager
def _torch_flags() -> Iterator[None]:
    """Those of `deterministic=` and `benchmark=`."""
    strict = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark, variable = torch.backends.cudnn.benchmark, "CUBLAS_WORKSPACE_CONFIG"
    workspace = os.environ.get(variable)
    try:
        yield
    finally:
        now = torch.are_deterministic_algorithms_enabled()
        if (now, torch.is_deterministic_algorithms_warn_only_enabled()) != (strict, lenient):
            torch.use_deterministic_algorithms(strict, warn_only=lenient)
        torch.backends.cudnn.benchmark = benchmark
        if workspace is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = workspace
