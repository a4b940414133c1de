"""The executors that need nothing but this machine."""

from fedcore.executors.in_process import InProcess
from fedcore.executors.processes import Processes

__all__ = ["InProcess", "Processes"]
