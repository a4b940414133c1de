"""Executors that run clients on this machine, and the parts for writing your own.

Pass `Processes` or `InProcess` as `Federation(executor=...)`. Both give the same bytes.
"""

from fedcore.executors.broadcasts import BroadcastCache, Encoded
from fedcore.executors.in_process import InProcess
from fedcore.executors.payload import Payload
from fedcore.executors.processes import Processes
from fedcore.executors.supervisor import PendingJob, Supervisor, WorkerSlot
from fedcore.executors.wakeup import Wakeup

__all__ = [
    "BroadcastCache",
    "Encoded",
    "InProcess",
    "Payload",
    "PendingJob",
    "Processes",
    "Supervisor",
    "Wakeup",
    "WorkerSlot",
]
