"""The host's end of one worker process. Nothing here waits for the worker."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from fedcore.executors.fork_server import ForkedProcess, blocking_pair
from fedcore.executors.protocol import LENGTH, STATUS, RunJob, WorkerInit, WorkerMessage
from fedcore.executors.shared_memory import mapped
from fedcore.work import messages

_CHUNK = 1 << 16


class WorkerProcess:
    def __init__(
        self,
        fork: Callable[[Sequence[int]], ForkedProcess],
        init: WorkerInit,
        payload_file: int,
        shared_file: int,
    ) -> None:
        self.hung_up = False
        self.socket, theirs = blocking_pair()
        self.socket.setblocking(False)
        self._status = mapped(shared_file, init.status)
        STATUS.pack_into(self._status, 0, -1, -1, 0.0)
        self._outbox = bytearray()
        self._inbox = bytearray()
        with theirs:
            self.forked = fork((theirs.fileno(), payload_file, shared_file))
        self.send(init)

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: WorkerInit | RunJob, *, at_once: bool = True) -> None:
        """Otherwise it goes with the next `flush`."""
        data = messages.encode(message)
        self._outbox += LENGTH.pack(len(data))
        self._outbox += data
        if at_once:
            self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                del self._outbox[: self.socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # It is dead, which `receive` will find.
            self._outbox.clear()

    def receive(self) -> list[WorkerMessage]:
        try:
            # Bounded, so that a trainer that logs without pause cannot keep the host here.
            for _ in range(64):
                if not (data := self.socket.recv(_CHUNK)):
                    raise ConnectionResetError
                self._inbox += data
                if len(data) < _CHUNK:
                    break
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

    def close(self) -> None:
        self.forked.close()
        self.socket.close()
        self._status.close()
