"""Threads that take jobs in order, work on them apart, and finish them in order."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from fedcore.codec.layout import CHUNK_BYTES
from fedcore.codec.workspace import Workspace, borrow, give_back
from fedcore.errors import CodecError

Job = TypeVar("Job")
Step = Callable[[], object]
Finish = Callable[[], Step | None]

_DEFAULT_MOST = 8


def thread_count(threads: int | None, nbytes: int) -> int:
    """The threads worth starting for this many bytes."""
    if threads is None:
        threads = min(torch.get_num_threads(), _DEFAULT_MOST)
    if not isinstance(threads, int) or threads < 1:
        raise CodecError(f"threads must be a whole number from 1 up, not {threads!r}.")
    return max(1, min(threads, nbytes // CHUNK_BYTES))


def run(jobs: Iterable[Job], work: Callable[[Job, Workspace], Finish | None], threads: int) -> None:
    """Work on every job, on the calling thread and `threads - 1` more.

    `work` returns a `Finish` for all jobs or for none. Those run one at a time in the jobs' order,
    and a step that one returns runs in any order. Until then the job's workspace is left as it
    is. At most two jobs a thread wait for their turn, which bounds memory.
    """
    if threads > 1:
        _ThreadPool(jobs, work, threads).run()
        return
    space = borrow()
    for job in jobs:
        if (finish := work(job, space)) and (step := finish()):
            step()
    give_back(space)


class _ThreadState:
    """One thread's workspaces and pending steps, kept with it because its core has cached them."""

    def __init__(self) -> None:
        self.spaces: list[Workspace] = []
        self.finished: list[tuple[Step | None, Workspace]] = []

    def clear(self) -> None:
        while self.finished:
            step, space = self.finished.pop()
            if step:
                step()
            self.spaces.append(space)


class _ThreadPool(Generic[Job]):
    """A thread that is ahead leaves its `Finish` to the one behind, rather than sleep."""

    def __init__(
        self, jobs: Iterable[Job], work: Callable[[Job, Workspace], Finish | None], threads: int
    ) -> None:
        self._jobs = enumerate(jobs)
        self._work = work
        self._states = [_ThreadState() for _ in range(threads)]
        self._taking = threading.Lock()
        self._room = threading.Semaphore(2 * threads)
        self._handing = threading.Lock()
        self._waiting: dict[int, tuple[Finish, Workspace, _ThreadState]] = {}
        self._turn = 0
        self._errors: list[BaseException] = []

    def run(self) -> None:
        started = []
        try:
            for state in self._states[1:]:
                thread = threading.Thread(target=self._serve, args=[state], name="fedcore-codec")
                thread.start()
                started.append(thread)
            self._serve(self._states[0])
        except BaseException as error:
            self._fail(error)
        for thread in started:
            thread.join()
        if self._errors:
            raise self._errors[0]
        for state in self._states:
            state.clear()
            for space in state.spaces:
                give_back(space)

    def _serve(self, state: _ThreadState) -> None:
        try:
            while taken := self._take():
                number, job = taken
                space = state.spaces.pop() if state.spaces else borrow()
                if finish := self._work(job, space):
                    self._hand_in(number, finish, space, state)
                    state.clear()
                else:
                    state.spaces.append(space)
                    self._room.release()
        except BaseException as error:
            self._fail(error)

    def _take(self) -> tuple[int, Job] | None:
        self._room.acquire()
        with self._taking:
            return None if self._errors else next(self._jobs, None)

    def _hand_in(self, number: int, finish: Finish, space: Workspace, state: _ThreadState) -> None:
        with self._handing:
            self._waiting[number] = finish, space, state
            due = self._waiting.pop(self._turn, None)
        while due and not self._errors:
            finish, space, state = due
            state.finished.append((finish(), space))
            self._room.release()
            with self._handing:
                self._turn += 1
                due = self._waiting.pop(self._turn, None)

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._room.release(len(self._states))
