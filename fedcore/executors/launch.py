"""The script that a worker process starts from. It never imports the host's `__main__`."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def _end_with(host: int) -> None:
    """Die when the host does, even if it is killed while user code hangs here."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(host,), daemon=True).start()
    if os.getppid() != host:
        os._exit(1)


def _take_children_along(descriptors: list[int]) -> None:
    """However this process dies, a small one in its group then ends all that a trainer started."""
    worker = os.getpid()
    if os.fork() == 0:
        for descriptor in (*descriptors, 0, 1, 2):
            with suppress(OSError):
                os.close(descriptor)
        _watch(worker)


def _yield_on_waking() -> None:
    """A worker that took the host's core on getting a job would keep the next one from its own."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    parent, *descriptors = map(int, sys.argv[1:])
    _yield_on_waking()
    # A scheduler sends these to all of a job's processes. The host decides what they mean: a
    # worker that died of one would make its client look faulty. Unlike SIG_IGN, a handler is not
    # passed on to programs that the trainer starts.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    _take_children_along(descriptors)
    _end_with(parent)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    sys.path[:] = json.loads(os.environ.pop("FEDCORE_WORKER_PATH"))

    from fedcore.executors.worker import serve

    serve(*descriptors)
