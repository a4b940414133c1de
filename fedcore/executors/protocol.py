"""What the host and a worker process say to each other. Each message follows its length.

Pickle goes one way only, from the host to the workers that it started. What comes back is
MessagePack.
"""

import struct

from msgspec import Struct

from fedcore.executors.payload import Payload
from fedcore.executors.shared_memory import Region
from fedcore.ports.jobs import Assignment, Kind, Progress, Result
from fedcore.work.logs import LogEntry

LENGTH = struct.Struct("<Q")

STATUS = struct.Struct("<qqd")
"""The job, the position in it, and when timed user code began on the monotonic clock (or 0).
It lies in shared memory, so the host can still read it when the worker hangs or is dead."""


class WorkerInit(Struct, frozen=True):
    worker: int
    device: str
    payload: Payload
    status: Region


class RunJob(Struct, frozen=True):
    job: int
    kind: Kind
    assignments: tuple[Assignment, ...]
    broadcast: bytes | None
    """Pickled without its weights; None if it is the same as in this worker's last job."""
    weights: Region | None
    total: Region | None


class WorkerReady(Struct, frozen=True, tag=True):
    pass


class JobProgress(Struct, frozen=True, tag=True):
    progress: Progress


class WorkerLog(Struct, frozen=True, tag=True):
    entry: LogEntry


class JobDone(Struct, frozen=True, tag=True):
    job: int
    result: Result
    summed: bool
    """The total's delta is not in the result, but in the job's region."""
    seconds: float


class WorkerError(Struct, frozen=True, tag=True):
    """The worker cannot run any client."""

    error: str


WorkerMessage = WorkerReady | JobProgress | WorkerLog | JobDone | WorkerError
