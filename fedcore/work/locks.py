"""A lock for the whole process."""

import os
import threading


class ProcessLock:
    """A lock that is released in a forked child, where the thread that held it no longer exists."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *failure: object) -> None:
        if self._lock.locked():
            self._lock.release()


GLOBAL_GENERATORS = ProcessLock()
"""User code in the host draws on the process's global generators, so federations take turns."""
