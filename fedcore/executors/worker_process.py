"""The host's end of one worker process. Nothing here waits for the worker."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from fedcore.executors.protocol import LENGTH, STATUS, RunJob, WorkerInit, WorkerMessage
from fedcore.executors.shared_memory import mapped
from fedcore.work import messages

_LAUNCH = Path(__file__).with_name("launch.py")


class WorkerProcess:
    def __init__(self, init: WorkerInit, payload_file: int, shared_file: int, threads: int) -> None:
        self.hung_up = False
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        self._status = mapped(shared_file, init.status)
        STATUS.pack_into(self._status, 0, -1, -1, 0.0)
        self._outbox: deque[memoryview] = deque()
        self._inbox = bytearray()
        descriptors = (theirs.fileno(), payload_file, shared_file)
        with theirs:
            # A new interpreter, never a copy of this one, whose other threads may hold locks.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", _LAUNCH, *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_environment(threads),
                process_group=0,
            )
        self.send(init)

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: WorkerInit | RunJob) -> None:
        data = messages.encode(message)
        self._outbox.append(memoryview(LENGTH.pack(len(data)) + data))
        self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                self._outbox[0] = self._outbox[0][self.socket.send(self._outbox[0]) :]
                if not self._outbox[0]:
                    self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:  # It is dead, which `receive` will find.
            self._outbox.clear()

    def receive(self) -> list[WorkerMessage]:
        try:
            # Bounded, so that a trainer that logs without pause cannot keep the host here.
            for _ in range(64):
                if not (data := self.socket.recv(1 << 16)):
                    raise ConnectionResetError
                self._inbox += data
        except BlockingIOError:
            pass
        except OSError:
            self.hung_up = True
        reports, start = [], 0
        while len(self._inbox) - start >= LENGTH.size:
            end = start + LENGTH.size + LENGTH.unpack_from(self._inbox, start)[0]
            if end > len(self._inbox):
                break
            reports.append(
                messages.decode(self._inbox[start + LENGTH.size : end], cast(Any, WorkerMessage))
            )
            start = end
        del self._inbox[:start]
        return reports

    def status(self) -> tuple[int, int, float]:
        """The job, the position in it, and for how many seconds timed user code has run."""
        job, position, since = STATUS.unpack(self._status[: STATUS.size])
        return job, position, since and time.clock_gettime(time.CLOCK_MONOTONIC) - since

    def is_dead(self) -> bool:
        return self.hung_up or self._process.poll() is not None

    def kill(self) -> None:
        """End the worker and whatever it started, such as a loader's processes."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def reap(self) -> str:
        """Wait for the killed worker, and say how it ended."""
        code = self._process.wait()
        if code >= 0:
            return f"exited with status {code}"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"was killed by signal {-code}"

    def close(self) -> None:
        self.socket.close()
        self._status.close()


def _environment(threads: int) -> dict[str, str]:
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return {
        "PYTHONHASHSEED": "0",  # The order of a set of strings is then the same in every worker.
        # glibc would give each step's activations back to the system, and fault them in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        **os.environ,
        **dict.fromkeys(pools, str(threads)),
        "FEDCORE_WORKER_PATH": json.dumps(
            [os.fspath(Path(entry).absolute()) for entry in sys.path]
        ),
    }
