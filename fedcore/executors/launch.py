"""The script of the fork server, the parent of all workers. It never imports the host's `__main__`.

It imports torch once, runs no code of the user's, has a single thread, and forks a worker for each
request. Where a fork would not be sound, the worker becomes a new interpreter and imports torch
itself, with the same results: on macOS, if importing torch has started a thread or a GPU's driver,
and if `sys.path` now leads to other files for a module that is already imported.

A request is one byte with four descriptors: a control socket, and the three that `worker.serve`
takes. On the control socket the host writes a `Place`, as a line of JSON. It reads two lines there:
the worker's process id, and later how the worker ended. When the host shuts its end, the worker is
killed.
"""

import ctypes
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn, TypedDict

_PR_SET_PDEATHSIG = 1
_TICK = 0.1
"""Seconds between two looks for a host or a worker that has died."""
_PLACE = "FEDCORE_WORKER_PLACE"
_PARTS = ("executors.worker", "engine", "tasks", "training", "strategies", "privacy")
"""Not `data`, since pyarrow starts a thread as it is imported."""


class Place(TypedDict):
    """What a worker takes from the host as it is now, rather than from the fork server."""

    path: list[str]
    directory: str | None
    variables: dict[str, str]


def command(place: Place, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The arguments that run this script, and what to add to its environment."""
    words = [sys.executable, "-P", "-u", __file__, *map(str, arguments)]
    return words, {_PLACE: json.dumps(place)}


def ending(code: int) -> str:
    """A return code in words."""
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def kill_group(leader: int) -> None:
    """End a worker and whatever it started, such as a loader's processes."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


class _ForkLoop:
    def __init__(self, host: int, requests: int, *, optimizers: bool) -> None:
        self._host, self._own, self._path = host, os.getpid(), list(sys.path)
        self._requests = socket.socket(fileno=requests)
        self._workers: dict[int, socket.socket] = {}
        self._forkable = sys.platform == "linux" and _import_torch(host, optimizers=optimizers)
        self._selector = selectors.PollSelector()  # It has no descriptor for a worker to inherit.
        self._selector.register(self._requests, selectors.EVENT_READ)

    def run(self) -> None:
        try:
            while os.getppid() == self._host:
                for key, _ in self._selector.select(_TICK):
                    if key.data is not None:
                        self._end(key.data)
                    elif descriptors := socket.recv_fds(self._requests, 1, 4)[1]:
                        self._start(socket.socket(fileno=descriptors[0]), descriptors[1:])
                    else:
                        return
                for worker in list(self._workers):
                    if (found := os.waitpid(worker, os.WNOHANG))[0]:
                        self._end(worker, found[1])
        finally:
            for worker in self._workers:
                kill_group(worker)

    def _start(self, control: socket.socket, descriptors: list[int]) -> None:
        try:
            with control.makefile() as lines:
                place = json.loads(lines.readline())
            if (worker := os.fork()) == 0:
                self._become_worker(control, place, descriptors)
        except (OSError, ValueError) as error:
            _say_last(control, f"0\ncould not be forked: {error}")
        else:
            with suppress(OSError):  # Both set it, so that it holds whichever goes on first.
                os.setpgid(worker, worker)
            self._workers[worker] = control
            self._selector.register(control, selectors.EVENT_READ, worker)
        for descriptor in descriptors:
            os.close(descriptor)

    def _end(self, worker: int, status: int | None = None) -> None:
        kill_group(worker)
        if status is None:
            os.kill(worker, signal.SIGKILL)  # It may have left its group.
            status = os.waitpid(worker, 0)[1]
        self._selector.unregister(control := self._workers.pop(worker))
        _say_last(control, ending(os.waitstatus_to_exitcode(status)))

    def _become_worker(
        self, control: socket.socket, place: Place, descriptors: list[int]
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)
            control.sendall(b"%d\n" % os.getpid())
            for each in (control, self._requests, *self._workers.values()):
                each.close()
            if not self._forkable or (place["path"] != self._path and _shadows(place["path"])):
                words, added = command(place, "worker", self._own, *descriptors)
                signal.pthread_sigmask(signal.SIG_BLOCK, _stop_signals())
                os.execve(words[0], words, os.environ | added)
            _enter(place)
            _work(self._own, descriptors)
        except ConnectionError:  # The host no longer wants it.
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def _say_last(control: socket.socket, line: str) -> None:
    with control, suppress(OSError):
        control.sendall(f"{line}\n".encode())


def _import_torch(host: int, *, optimizers: bool) -> bool:
    """Import what every worker needs, and say whether a fork of this process is then sound."""
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == host or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    gc.disable()
    import torch

    from fedcore.weights import torch_private

    for part in _PARTS:
        importlib.import_module(f"fedcore.{part}")
    if optimizers:
        torch_private.import_for_optimizers()
    gc.freeze()  # Or a worker's collections would write to, and so copy, every page of objects.
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # OpenBLAS ends its threads at a fork. Any that are left, such as those that a GPU's driver
    # starts when it is first asked anything, would be missing in a worker.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return _thread_count() == 1 and not torch.cuda.is_initialized()


def _thread_count() -> int:
    return len(list(Path("/proc/self/task").glob("*")))


def _shadows(path: list[str]) -> bool:
    """Whether this `sys.path` would give other files for modules that are already imported."""
    specs = (
        vars(module).get("__spec__") for name, module in sys.modules.items() if "." not in name
    )
    return any(
        (found := PathFinder.find_spec(spec.name, path)) and found.origin not in (None, spec.origin)
        for spec in list(specs)
        if spec is not None and spec.has_location
    )


def _enter(place: Place) -> None:
    sys.path[:] = place["path"]
    importlib.invalidate_caches()
    os.environ.update(place["variables"])
    if place["directory"] is not None:
        os.chdir(place["directory"])


def _work(server: int, descriptors: list[int]) -> None:
    _end_with(server)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    from fedcore.executors.worker import serve

    serve(*descriptors)


def _end_with(parent: int) -> None:
    """Die when the parent does, even if it is killed while user code hangs here."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_TICK)
    os.killpg(0, signal.SIGKILL)


def _yield_on_waking() -> None:
    """Make workers batch processes. Otherwise one that gets a job could take the host's core before
    the host has given the next worker its job."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _stop_signals() -> tuple[Any, ...]:
    return signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


def _main(role: str, parent: int, *descriptors: int) -> None:
    _yield_on_waking()
    # A scheduler sends these to all of a job's processes. The host decides what they mean: a
    # worker that died of one would make its client look faulty. Unlike SIG_IGN, a handler is not
    # passed on to programs that the trainer starts.
    for number in _stop_signals():
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _stop_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A host that ignores it would hide exit codes.
    place = json.loads(os.environ.pop(_PLACE))
    if role == "worker":
        _enter(place)
        _work(parent, list(descriptors))
    else:
        sys.path[:] = place["path"]
        _ForkLoop(parent, descriptors[0], optimizers=role == "server-with-optimizers").run()
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
