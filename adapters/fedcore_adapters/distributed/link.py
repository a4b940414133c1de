"""A two-way line between the leader and one follower, on process groups of their own.

Messages always go over gloo, which tells at once when the other end dies. Weights and sums ("bulk")
go over gloo or NCCL, and move only when a message from the leader says so. That keeps each rank to
one bulk transfer at a time, in an order that both ends know, which NCCL needs.

A message is a head, which has the format (2) and a length, and then the bytes of
`fedcore.work.messages.encode`. A heartbeat or a goodbye is a head alone.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedcore.errors import RunFailed
from fedcore.work import messages

_FORMAT = 2
_HEARTBEAT, _GOODBYE = 0, -1
"""A message's head is the format and the message's length, or one of these in place of a length."""


class Channel:
    """One tag of a process group that has two members."""

    def __init__(self, group: Any, tag: int, peer: int, device: str = "cpu") -> None:
        """`peer` is the other end's rank in the whole job."""
        self.peer = peer
        self._group = group
        self._tag = tag
        self._device = device

    def send(self, data: Tensor) -> None:
        self._move(self._group.send, data.to(self._device))

    def receive(self, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        data = torch.empty(size, dtype=dtype, device=self._device)
        self._move(self._group.recv, data)
        return data.cpu()

    def _move(self, operation: Callable[..., Any], data: Tensor) -> None:
        try:
            operation([data], 1 - self._group.rank(), self._tag).wait()
        except RuntimeError as error:
            raise lost(self.peer, f"died or cannot be reached ({error})") from error


def lost(rank: int, how: str) -> RunFailed:
    return RunFailed(
        f"Rank {rank} {how}. Launch the job again: with a run_dir, it resumes after the last "
        "completed round."
    )


class RankLink:
    def __init__(self, control: Channel, bulk: Channel, timeout: float) -> None:
        self.peer = control.peer
        self.bulk = bulk
        self._control = control
        self._sending = threading.Lock()
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._pause = timeout / 4

    def listen(self, kind: Any, on_message: Callable[[Any], None]) -> None:
        """On another thread, pass each message to `on_message`, and last the error that ends
        them."""
        for target, args in ((self._listen, (kind, on_message)), (self._send_heartbeats, ())):
            thread = threading.Thread(target=target, args=args, name="fedcore-link", daemon=True)
            thread.start()
            self._threads.append(thread)

    def send_message(self, message: Any) -> None:
        data = messages.as_tensor(message)
        self._send(len(data), data)

    def close(self) -> None:
        """Wait for the other end's goodbye: a thread left inside gloo would abort the exit."""
        if self._threads:
            self._say_goodbye()
        for thread in self._threads:
            thread.join()

    def _send(self, size: int, data: Tensor | None = None) -> None:
        with self._sending:
            if self._closing.is_set():
                raise lost(self.peer, "left the run")
            if size == _GOODBYE:
                self._closing.set()
            self._control.send(torch.tensor([_FORMAT, size], device="cpu"))
            if data is not None:
                self._control.send(data)

    def _listen(self, kind: Any, on_message: Callable[[Any], None]) -> None:
        try:
            while True:
                version, size = self._control.receive(2, torch.int64).tolist()
                if version != _FORMAT:
                    raise lost(self.peer, "runs another release of fedcore; install the same one")
                if size == _GOODBYE:
                    raise lost(self.peer, "left the run")
                if size != _HEARTBEAT:
                    on_message(messages.decode(self._control.receive(size), kind))
        except Exception as error:
            on_message(error)
            self._say_goodbye()

    def _send_heartbeats(self) -> None:
        """A machine that loses power closes no socket, so silence has to mean death."""
        with suppress(RunFailed):
            while not self._closing.wait(self._pause):
                self._send(_HEARTBEAT)

    def _say_goodbye(self) -> None:
        with suppress(RunFailed):
            self._send(_GOODBYE)
