"""The host's end of the fork server (`launch.py`), and keeping one from run to run.

Workers are forks of one new interpreter. A fork of the host could deadlock, because the host's
other threads may hold locks, and `multiprocessing`'s spawn would run the user's script again.
Nothing that the fork server imports may start a thread.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedcore.executors import launch
from fedcore.work.locks import ProcessLock

_KEEPING, _COUNTING = ProcessLock(), ProcessLock()
_SET_BY_LIBRARIES = (
    "TORCHINDUCTOR_CACHE_DIR",  # By torch, with the first optimizer.
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),  # By importing scikit-learn.
    "PYTEST_CURRENT_TEST",
)
"""Variables that appear as a program runs. A worker is given them, and needs no new server."""
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "Cpus_", "Mems_")


class ForkServer:
    """A running fork server. It ends when the last of its users has released it.

    Whoever makes it is the first user.
    """

    def __init__(self, threads: int, *, optimizers: bool) -> None:
        self._host, self._users = os.getpid(), 1
        self._inherited = _inherited(threads)
        self._requests, theirs = blocking_pair()
        role = "server-with-optimizers" if optimizers else "server"
        words, added = launch.command(current_place(), role, self._host, theirs.fileno())
        with theirs:
            self._process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(threads) | added,
                process_group=0,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fits(self, threads: int) -> bool:
        """Whether its workers are what a server that started now would give."""
        return self._inherited == _inherited(threads) and self.is_alive()

    def fork(self, place: launch.Place, descriptors: Sequence[int]) -> "ForkedProcess":
        """Ask for a worker, without waiting for it."""
        control, theirs = blocking_pair()
        with suppress(ConnectionError):  # The server is dead, which the worker's end will show.
            with theirs:
                socket.send_fds(self._requests, [b"\0"], [theirs.fileno(), *descriptors])
            control.sendall(json.dumps(place).encode() + b"\n")
        return ForkedProcess(control, self._process)

    def shared(self) -> "ForkServer":
        with _COUNTING:
            self._users += 1
        return self

    def release(self) -> None:
        with _COUNTING:
            self._users = users = self._users - 1
        if not users:
            self._requests.close()
            if os.getpid() == self._host:  # In a fork of the host, it is still the host's.
                self._process.kill()
                self._process.wait()


class ForkedProcess:
    """A child of the fork server, which alone can wait for it, and so kills it when asked."""

    def __init__(self, control: socket.socket, server: "subprocess.Popen[bytes]") -> None:
        self._control, self._server = control, server
        self._heard = b""
        self._over = False

    @property
    def lost_server(self) -> bool:
        """Whether it ended because the fork server did."""
        return self._over and self._heard.count(b"\n") < 2

    def is_dead(self) -> bool:
        self._listen(socket.MSG_DONTWAIT)
        return self._over

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def reap(self) -> str:
        """Wait for the killed process, and say how it ended."""
        self._listen(0)
        lines = self._heard.decode().splitlines()
        if not self.lost_server:
            return f"the worker process {lines[1]}"
        if lines:
            launch.kill_group(int(lines[0]))
        self._server.kill()
        return f"the process that forks workers {launch.ending(self._server.wait())}"

    def close(self) -> None:
        """Once it is killed. One that the server has yet to fork will never run."""
        self._listen(socket.MSG_DONTWAIT)
        if self._heard:
            self.reap()
        self._control.close()

    def _listen(self, flags: int) -> None:
        while not self._over:
            try:
                self._heard += (data := self._control.recv(4096, flags))
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            self._over = not data or self._heard.count(b"\n") == 2


class KeptServer:
    """A fork server that outlasts runs. It is replaced when it no longer fits the host."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._closed = False

    def start(self) -> None:
        """Have it import torch while the host goes on."""
        self._server = ForkServer(threads=1, optimizers=True)

    def get(self, threads: int) -> ForkServer | None:
        """A server for the caller to release, or None once this is closed."""
        with _KEEPING:
            if self._closed:
                return None
            if self._server is None or not self._server.fits(threads):
                old, self._server = self._server, ForkServer(threads, optimizers=True)
                if old is not None:
                    old.release()
            return self._server.shared()

    def close(self) -> None:
        with _KEEPING:
            self._closed = True
        if self._server is not None:
            self._server.release()


def blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Two joined sockets, whatever default timeout the host has set."""
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
    return pair


def current_place() -> launch.Place:
    directory = None
    with suppress(FileNotFoundError):
        directory = os.fspath(Path.cwd())
    return {
        "path": [os.fspath(Path(directory or "", entry)) for entry in sys.path],
        "directory": directory,
        "variables": {name: os.environ[name] for name in _SET_BY_LIBRARIES if name in os.environ},
    }


def _environment(threads: int) -> dict[str, str]:
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return {
        "PYTHONHASHSEED": "0",  # The order of a set of strings is then the same in every worker.
        # glibc would give each step's activations back to the system, and fault them in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        **os.environ,
        **dict.fromkeys(pools, str(threads)),
    }


def _inherited(threads: int) -> list[object]:
    """What a process gets from its parent as it starts, and libraries read only then."""
    variables = _environment(threads) | dict.fromkeys(_SET_BY_LIBRARIES)
    found: list[object] = [os.getpid(), variables, os.getpriority(os.PRIO_PROCESS, 0)]
    for output in (1, 2):
        with suppress(OSError):
            found.append(((file := os.fstat(output)).st_dev, file.st_ino))
    with suppress(OSError):
        own = Path("/proc/thread-self")
        status = (own / "status").read_bytes().decode(errors="replace").splitlines()
        found += [line for line in status if line.startswith(_INHERITED)]
        found += [(own / name).read_bytes() for name in ("limits", "cgroup")]
    return found
