"""Threads that take jobs in order, work on them apart, and finish them in order."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from fedcore.codec.layout import CHUNK_BYTES
from fedcore.codec.workspace import Workspace, borrow, give_back
from fedcore.errors import CodecError

Job = TypeVar("Job")
Finish = Callable[[], None]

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

    `work` may return a last step. Those run one at a time in the jobs' order, each with its
    job's workspace untouched. At most two jobs a thread are unfinished, which bounds memory.
    """
    if threads > 1:
        _Crew(jobs, work, threads).run()
        return
    space = borrow()
    for job in jobs:
        if finish := work(job, space):
            finish()
    give_back(space)


class _Crew(Generic[Job]):
    """A thread that is ahead leaves its last step to the one behind, rather than sleep."""

    def __init__(
        self, jobs: Iterable[Job], work: Callable[[Job, Workspace], Finish | None], threads: int
    ) -> None:
        self._jobs = enumerate(jobs)
        self._work = work
        self._threads = threads
        self._taking = threading.Lock()
        self._room = threading.Semaphore(2 * threads)
        self._handing = threading.Lock()
        self._done: dict[int, tuple[Finish | None, Workspace]] = {}
        self._turn = 0
        self._spare: list[Workspace] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        started = []
        try:
            for _ in range(self._threads - 1):
                thread = threading.Thread(target=self._serve, name="fedcore-codec")
                thread.start()
                started.append(thread)
            self._serve()
        except BaseException as error:
            self._fail(error)
        for thread in started:
            thread.join()
        if self._errors:
            raise self._errors[0]
        for space in self._spare:
            give_back(space)

    def _serve(self) -> None:
        try:
            while taken := self._take():
                number, job, space = taken
                self._hand_in(number, self._work(job, space), space)
        except BaseException as error:
            self._fail(error)

    def _take(self) -> tuple[int, Job, Workspace] | None:
        self._room.acquire()
        with self._taking:
            taken = None if self._errors else next(self._jobs, None)
            return taken and (*taken, self._spare.pop() if self._spare else borrow())

    def _hand_in(self, number: int, finish: Finish | None, space: Workspace) -> None:
        with self._handing:
            self._done[number] = finish, space
            due = self._done.pop(self._turn, None)
        while due and not self._errors:
            finish, space = due
            if finish:
                finish()
            self._spare.append(space)
            self._room.release()
            with self._handing:
                self._turn += 1
                due = self._done.pop(self._turn, None)

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._room.release(self._threads)
