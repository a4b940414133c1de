"""Where a site trains, and a coordinator tests, unless an executor is named."""

from fedcore.executors import InProcess, Processes
from fedcore.ports.executor import Executor


def one_worker() -> Executor:
    """A process of its own where there can be one, which is everywhere but on Windows."""
    return Processes(1) if Processes.SUPPORTED else InProcess()
