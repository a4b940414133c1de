"""The run's own thread: open the books, play the rounds, say how it ended, and let go.

Everything that can block happens here, so the host's event loop only ever hears a bell.
"""

import ctypes
import errno
import sqlite3
import threading
import traceback
from contextlib import ExitStack, suppress

import torch
from msgspec import Struct, structs
from torch import nn

from fedcore import modules
from fedcore.bus import Bus
from fedcore.engine.dispatch import Dispatch
from fedcore.engine.loop import Loop
from fedcore.engine.recipe import Recipe
from fedcore.engine.recovery import Books, open_books, recover
from fedcore.engine.surroundings import Surroundings
from fedcore.errors import FedcoreError, RunFailed
from fedcore.events import RunFinished
from fedcore.ports.executor import Collective, Ending, Executor, Farewell, Session, Venue
from fedcore.subscribers import Subscription
from fedcore.weights import privately_held, size_of

_LAST_WORDS = 0.25
"""Seconds to let subscribers catch up, so that one that fails is logged before the run's end."""


class Opened(Struct, frozen=True):
    books: Books
    first_seq: int
    """The events of this start are those above it."""
    subscriptions: tuple[Subscription, ...]


class Driver:
    """Its public attributes are written by its thread, which then rings the bus's bell."""

    def __init__(self, recipe: Recipe, bus: Bus) -> None:
        self.opened: Opened | None = None
        self.rounds_over = False
        self.outcome: tuple[Ending, nn.Module] | BaseException | None = None
        self.closed = False
        self.heard = threading.Event()
        """The host sets it once subscribers have caught up with the last round."""
        self._recipe = recipe
        self._bus = bus
        self._loop: Loop | None = None
        self._session: Session | None = None
        self._halt = threading.Event()
        self._wind_down = threading.Event()
        self._released = threading.Event()
        threading.Thread(target=self._main, name="fedcore-run", daemon=True).start()

    @property
    def round(self) -> int:
        return self._loop.current if self._loop else 0

    def stop(self, *, finish_round: bool = False) -> None:
        self._wind_down.set()
        if not finish_round:
            self._halt.set()
            if (session := self._session) is not None:
                session.wake()

    def release(self) -> None:
        """Nothing more will be published, so the log can be closed and the folder unlocked."""
        self._released.set()

    def _main(self) -> None:
        try:
            _use_one_thread()
            with ExitStack() as stack:
                try:
                    self.outcome = self._run(stack)
                except BaseException as error:
                    self.outcome = self._explained(error)
                self._bus.end()
                self._released.wait()
        finally:
            self._loop = None
            self.closed = True
            self._bus.end()

    def _run(self, stack: ExitStack) -> tuple[Ending, nn.Module]:
        recipe = self._recipe
        around = Surroundings(recipe)
        executor = around.executor()
        venue = Venue(
            roster=recipe.roster,
            cohort=(recipe.plan.cohort or len(recipe.roster)) + recipe.over_select,
            rank=around.rank,
            addresses=around.addresses,
        )
        if isinstance(executor, Collective) and not executor.leads(venue):
            nowhere = structs.replace(recipe, folder=None, mirror=None)
            self._open(stack.enter_context(open_books(nowhere, around, self._bus.deliver)), 0, ())
            ending = executor.follow(recipe.setup, venue)
        else:
            books = stack.enter_context(open_books(recipe, around, self._bus.deliver))
            ending = self._lead(
                books, around, executor, structs.replace(venue, run_id=books.run_id)
            )
        return ending, modules.with_weights(recipe.setup.model, ending.weights)

    def _lead(self, books: Books, around: Surroundings, executor: Executor, venue: Venue) -> Ending:
        recipe, first_seq = self._recipe, books.log.head
        self._loop = loop = Loop(recipe, books, *recover(recipe, around, books))
        for failure in around.failures:
            books.log.append(structs.replace(failure, round=loop.current))
        try:
            with executor.open(recipe.setup, venue) as session:
                self._session = session
                self._open(books, first_seq, recipe.subscriptions + around.subscriptions)
                size = size_of(loop.weights.values())
                reason = loop.run(Dispatch(session, books.log, self._halt, size), self._wind_down)
                ending = Ending(loop.weights, loop.completed, reason)
                if isinstance(session, Farewell):
                    session.conclude(ending)
        except BaseException as error:
            with suppress(Exception):  # The disk may be why it failed.
                text = "".join(traceback.format_exception_only(error)).strip()
                self._finish(books, RunFinished("failed", text, round=loop.completed))
            raise
        finally:
            self._session = None
            loop.close()
        self._finish(books, RunFinished(reason, round=loop.completed))
        loop.mirror(wait=reason != "stopped")
        if recipe.folder is None:  # The store may hold these very tensors, so the host gets a copy.
            copies = {name: tensor.clone() for name, tensor in ending.weights.items()}
            return structs.replace(ending, weights=copies)
        return structs.replace(ending, weights=privately_held(ending.weights))

    def _open(self, books: Books, first_seq: int, subscriptions: tuple[Subscription, ...]) -> None:
        self.opened = Opened(books, first_seq, subscriptions)
        self._bus.bell.ring()

    def _finish(self, books: Books, event: RunFinished) -> None:
        books.log.commit()
        self.rounds_over = True
        self._bus.bell.ring()
        if self.opened is not None and not self._halt.is_set():
            self.heard.wait(_LAST_WORDS)
        books.log.commit(event)

    def _explained(self, error: BaseException) -> BaseException:
        folder = self._recipe.folder
        storage = (
            isinstance(error, sqlite3.OperationalError) or getattr(error, "errno", None) in _DISK
        )
        if folder is None or not storage or isinstance(error, FedcoreError):
            return error
        failure = RunFailed(
            f"The run folder {folder} cannot be written: {error}. Every completed round is kept: "
            "make room on the disk or mend it, and start the run again to continue."
        )
        failure.__cause__ = error
        return failure


_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


def _use_one_thread() -> None:
    """Make this thread's tensor work serial, and leave the host's other threads as they are.

    The server's sums then have the same bits on any number of cores, and no idle OpenMP threads
    spin on cores that workers need. `torch.set_num_threads` would change the host's setting too.
    """
    torch.get_num_threads()  # torch sets each thread up on first use, which would undo this.
    with suppress(OSError):
        library = ctypes.CDLL(torch._C.__file__)
        for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
            if hasattr(library, name):
                getattr(library, name)(1)
