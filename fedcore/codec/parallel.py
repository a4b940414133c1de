"""Threads that take jobs in order, work on them apart, and can take turns to finish."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from fedcore.codec.layout import CHUNK_BYTES
from fedcore.codec.workspace import Workspace, borrow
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

    `work` may return a last step, for all jobs or for none, and those steps run one at a time in
    the jobs' order. A thread holds one job at a time, which bounds memory.
    """
    if threads > 1:
        _Crew(jobs, work).run(threads)
        return
    with borrow() as space:
        for job in jobs:
            if finish := work(job, space):
                finish()


class _Crew(Generic[Job]):
    def __init__(
        self, jobs: Iterable[Job], work: Callable[[Job, Workspace], Finish | None]
    ) -> None:
        self._jobs = enumerate(jobs)
        self._work = work
        self._taking = threading.Lock()
        self._changed = threading.Condition()
        self._turn = 0
        self._errors: list[BaseException] = []

    def run(self, threads: int) -> None:
        started = []
        try:
            for _ in range(threads - 1):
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

    def _serve(self) -> None:
        try:
            with borrow() as space:
                while taken := self._take():
                    number, job = taken
                    if finish := self._work(job, space):
                        self._in_turn(number, finish)
        except BaseException as error:
            self._fail(error)

    def _take(self) -> tuple[int, Job] | None:
        with self._taking:
            return None if self._errors else next(self._jobs, None)

    def _in_turn(self, number: int, finish: Finish) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == number or self._errors)
        if not self._errors:
            finish()
            with self._changed:
                self._turn += 1
                self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._errors.append(error)
            self._changed.notify_all()
