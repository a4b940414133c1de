"""The user's train and test functions, made into a task."""

from fedcore.tasks.decorators import federate
from fedcore.tasks.task import FLTask, HuggingFaceFLTask, PyTorchFLTask

__all__ = ["FLTask", "HuggingFaceFLTask", "PyTorchFLTask", "federate"]
