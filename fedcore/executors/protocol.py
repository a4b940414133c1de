"""What the host and a worker process say to each other. Each message follows its length."""

import struct

import torch
from msgspec import Struct

from fedcore.executors.payload import PickleLocation
from fedcore.executors.shared_memory import Region
from fedcore.ports.jobs import Assignment, Kind, Progress, Result

LENGTH = struct.Struct("<Q")

STATUS = struct.Struct("<qqd")
"""The job, the position in it, and when timed user code began on the monotonic clock (or 0).
It lies in shared memory, so the host can still read it when the worker hangs or is dead."""


class TorchSettings(Struct, frozen=True):
    """The host's global settings that change results, for a worker to take over."""

    dtype: str
    matmul_precision: str
    deterministic: bool
    warn_only: bool

    @classmethod
    def current(cls) -> "TorchSettings":
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # It was set for each backend, and there is no one answer.
            precision = "highest"
        return cls(
            str(torch.get_default_dtype()).removeprefix("torch."),
            precision,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def apply(self) -> None:
        torch.set_default_dtype(getattr(torch, self.dtype))
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)


class WorkerInit(Struct, frozen=True):
    worker: int
    device: str
    setup: PickleLocation
    model: PickleLocation
    status: Region
    settings: TorchSettings


class RunJob(Struct, frozen=True):
    job: int
    kind: Kind
    assignments: tuple[Assignment, ...]
    broadcast: bytes | None
    """Pickled without its weights; None if it is the same as in this worker's last order."""
    weights: Region | None
    total: Region | None


class WorkerReady(Struct, frozen=True, tag=True):
    pass


class JobProgress(Struct, frozen=True, tag=True):
    progress: Progress


class JobDone(Struct, frozen=True, tag=True):
    job: int
    result: Result
    summed: bool
    """The total's delta is not in the result, but in the order's region."""


class WorkerError(Struct, frozen=True, tag=True):
    """The worker cannot run any client."""

    error: str


WorkerMessage = WorkerReady | JobProgress | JobDone | WorkerError
