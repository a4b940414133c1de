"""Hiding the launcher from the user's code.

Libraries such as HuggingFace's `Trainer` read the launcher's variables and average gradients over
all ranks. Here each rank trains another client, so that would hang, or mix the clients' data.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)


@contextmanager
def _alone() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


class SingleRankTask:
    """A task whose trainer and tester find no sign of other ranks."""

    def __init__(self, task: Any) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        """All else is the task's own, such as training clients together, which affects the bits."""
        if name.startswith("_"):  # pickle asks before there is a task.
            raise AttributeError(name)
        return getattr(self._task, name)

    def train(self, *arguments: Any) -> Any:
        with _alone():
            return self._task.train(*arguments)

    def test(self, *arguments: Any) -> Any:
        with _alone():
            return self._task.test(*arguments)
