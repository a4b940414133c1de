"""Tasks that are made of your own train and test functions, and helpers for writing other tasks."""

from fedcore.tasks.binding import bind
from fedcore.tasks.decorators import federate
from fedcore.tasks.loaders import as_loader, columns_of
from fedcore.tasks.task import FLTask, HuggingFaceFLTask, PyTorchFLTask

__all__ = [
    "FLTask",
    "HuggingFaceFLTask",
    "PyTorchFLTask",
    "as_loader",
    "bind",
    "columns_of",
    "federate",
]
