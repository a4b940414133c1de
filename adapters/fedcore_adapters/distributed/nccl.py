"""An NCCL group whose failures are exceptions."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


def nccl_pair(store: Any, side: int, timeout: timedelta) -> Any:
    """A group of two, in which `wait` blocks until a transfer is over, and raises if it failed.

    By default `wait` returns at once, and a watchdog thread aborts the process on a failure. The
    one switch is a variable that the constructor reads, so the host's own groups are not affected.
    """
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        return vars(dist)["ProcessGroupNCCL"](store, side, 2, timeout)  # Only CUDA builds have it.
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before
