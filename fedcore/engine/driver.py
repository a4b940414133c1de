"""The run's own thread: open the storage, run the rounds, log how it ended, and clean up.

Sums, `fsync`, SQLite, Ray and torch.distributed all block. As an async task the driver would hop to
a thread for each of them, and a host that blocked its loop would stall the training. So the rounds
are plain sequential code on this thread, which only ever wakes the host's event loop.
"""

import copy
import errno
import sqlite3
import threading
import traceback
from contextlib import ExitStack, suppress

from msgspec import Struct, structs
from torch import nn

from fedcore.engine.bus import Bus
from fedcore.engine.controls import Controls, RoundGate
from fedcore.engine.guarded_platform import GuardedPlatform
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobScheduler
from fedcore.engine.loop import RoundLoop
from fedcore.engine.recovery import RunStorage, inherit, open_storage, recover, reopening_notices
from fedcore.engine.run_config import RunConfig
from fedcore.engine.steering import Steering
from fedcore.engine.warning_channel import WarningChannel
from fedcore.errors import FedcoreError, RunFailed
from fedcore.events import RunFinished, RunPaused
from fedcore.ports.executor import (
    ClusterInfo,
    Collective,
    Executor,
    FinalState,
    Session,
    SupportsFinish,
    SupportsSpilling,
)
from fedcore.ports.jobs import Notice
from fedcore.subscribers import Subscription
from fedcore.weights import Weights, privately_held, size_of, torch_private
from fedcore.weights.mapped import copy_on_write, is_mapped
from fedcore.work import dynamic

_CATCH_UP_SECONDS = 0.25
"""Seconds to let subscribers catch up, so that one that fails is logged before the run's end."""


class OpenedRun(Struct, frozen=True):
    storage: RunStorage
    first_seq: int
    """The events of this start are those above it."""
    subscriptions: tuple[Subscription, ...]
    controls: Controls | None = None
    """None on a rank that follows."""


class Driver:
    """Its public attributes are written by its thread, which then notifies the bus."""

    def __init__(self, run_config: RunConfig, bus: Bus) -> None:
        self.opened: OpenedRun | None = None
        self.rounds_over = False
        self.outcome: tuple[FinalState, nn.Module, Weights] | BaseException | None = None
        self.closed = False
        self.warnings = WarningChannel(
            strict=run_config.settings.strict,
            origin=run_config.origin,
            muted=run_config.recording is not None,
        )
        self.caught_up = threading.Event()
        """The host sets it once subscribers have caught up with the last round."""
        self.run_config = run_config
        self._bus = bus
        self._loop: RoundLoop | None = None
        self._session: Session | None = None
        self._stop_now = threading.Event()
        self._gate = RoundGate(paused=run_config.paused, notify=bus.notify)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._main, name="fedcore-run", daemon=True)
        self._thread.start()

    @property
    def round(self) -> int:
        return self._gate.current

    def stop(self, *, finish_round: bool = False) -> None:
        if not finish_round:
            self._stop_now.set()
        self._gate.stop()
        if not finish_round and (session := self._session) is not None:
            session.wake()

    def model(self) -> nn.Module:
        """With the newest committed weights."""
        setup, opened = self.run_config.setup, self.opened
        assert opened is not None
        weights = (loop := self._loop) and loop.newest_weights()
        weights = weights or opened.storage.store.latest(as_stored=True)[1]
        return dynamic.with_weights(setup.model, weights, setup.terms.layout)

    def release(self) -> None:
        """Nothing more will be published, so the log can be closed and the folder unlocked."""
        self._released.set()

    def join(self) -> None:
        """Once it is `closed`. A thread that freed tensors as Python exits would abort that."""
        self._thread.join()

    def let_go_of_error(self) -> None:
        """Keep only a copy of it, with its traceback as text. The error's own traceback refers to
        this driver, so that cycle would keep the run's memory until a garbage collection."""
        if isinstance(error := self.outcome, BaseException):
            with suppress(Exception):  # The error's class may not be built from its `args`.
                twin = copy.copy(error)
                twin.__notes__ = ["".join(traceback.format_exception(error))]
                self.outcome = twin

    def _main(self) -> None:
        try:
            # The server's sums then have the same bits on any number of cores, and no idle
            # OpenMP threads spin on cores that workers need.
            torch_private.use_one_thread()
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

    def _run(self, stack: ExitStack) -> tuple[FinalState, nn.Module, Weights]:
        run_config = self.run_config
        guarded = GuardedPlatform(run_config)
        executor = guarded.executor()
        cluster = ClusterInfo(
            roster=run_config.roster,
            cohort=(run_config.plan.cohort or len(run_config.roster))
            + run_config.settings.over_select,
            rank=guarded.rank,
            addresses=guarded.addresses,
        )
        if isinstance(executor, Collective) and not executor.leads(cluster):
            in_memory = structs.replace(run_config, folder=None, mirror=None)
            storage = stack.enter_context(open_storage(in_memory, guarded, self._bus.deliver))
            self._open(OpenedRun(storage, 0, ()))
            final = executor.follow(run_config.setup, cluster)
        else:
            storage = stack.enter_context(open_storage(run_config, guarded, self._bus.deliver))
            final = self._lead(
                storage, guarded, executor, structs.replace(cluster, run_id=storage.run_id)
            )
        layout = run_config.setup.terms.layout
        model = dynamic.with_weights(run_config.setup.model, final.weights, layout)
        final = structs.replace(final, weights=final.weights | copy_on_write(final.weights))
        return final, model, storage.store.state_dict(final.weights, layout)

    def _lead(
        self,
        storage: RunStorage,
        guarded: GuardedPlatform,
        executor: Executor,
        cluster: ClusterInfo,
    ) -> FinalState:
        run_config, gate = self.run_config, self._gate
        inherited = self._inherit(storage, guarded)
        first_seq, steering = storage.log.head, Steering(run_config, storage.store)
        round, snapshot = recover(run_config, guarded, storage, steering)
        gate.begun = gate.current = round
        first = min(round + 1, steering.at(round + 1).rounds)
        cluster = structs.replace(
            cluster,
            roster=steering.clients_from(round + 1, check=False),
            first_config=lambda: steering.settings(first, storage.store)[1].config,
        )
        self.warnings.open(storage.log.append, storage.store.warnings(), round)
        health = RunHealth(self.warnings, storage.store, run_config.followed, run_config.merge)
        self._loop = loop = RoundLoop(run_config, storage, health, steering, gate, snapshot)
        controls = None
        del snapshot
        try:
            for failure in guarded.failures:
                self.warnings.subscriber_failed(failure)
            reopening = reopening_notices(run_config, storage.store, round)
            for notice in (*run_config.notices, *guarded.notices, *inherited, *reopening):
                self.warnings.warn(notice)
            self.warnings.raise_if_strict()
            with executor.open(run_config.setup, cluster) as session:
                self._session = session
                if isinstance(session, SupportsSpilling):
                    session.spill(loop.weights)
                controls = Controls(run_config, steering, gate, storage.log, session)
                if run_config.paused:
                    storage.log.commit(RunPaused(round=round))
                subscriptions = run_config.subscriptions + guarded.subscriptions()
                self._open(OpenedRun(storage, first_seq, subscriptions, controls))
                size = size_of(loop.weights.values())
                reason = loop.run(JobScheduler(session, storage.log, self._stop_now, size))
                final = FinalState(loop.weights, loop.completed, reason)
                if isinstance(session, SupportsFinish):
                    session.conclude(final)
        except BaseException as error:
            with suppress(Exception):  # The disk may be why it failed.
                text = "".join(traceback.format_exception_only(error)).strip()
                self._finish(storage, RunFinished("failed", text, round=loop.completed))
            if isinstance(error, OSError):
                loop.check_folder()
            raise
        finally:
            self._session = None
            if controls is not None:
                controls.close()
            loop.close()
        self._finish(storage, RunFinished(reason, round=loop.completed))
        loop.mirror(wait=reason != "stopped")
        if run_config.folder is None:
            # The store may hold these very tensors, so the host gets a copy; of mapped ones, later.
            copies = {n: t if is_mapped(t) else t.clone() for n, t in final.weights.items()}
            return structs.replace(final, weights=copies)
        return structs.replace(final, weights=privately_held(final.weights))

    def _inherit(self, storage: RunStorage, guarded: GuardedPlatform) -> tuple[Notice, ...]:
        if self.run_config.past is None or storage.committer.saved_rounds():
            return ()
        inherit(self.run_config, guarded, storage, past := self.run_config.past(self._stop_now))
        return past.notices

    def _open(self, opened: OpenedRun) -> None:
        self.opened = opened
        self._bus.notify()

    def _finish(self, storage: RunStorage, event: RunFinished) -> None:
        storage.log.commit()
        self.rounds_over = True
        self._bus.notify()
        if self.opened is not None and not self._stop_now.is_set():
            self.caught_up.wait(_CATCH_UP_SECONDS)
        storage.log.commit(event)

    def _explained(self, error: BaseException) -> BaseException:
        folder = self.run_config.folder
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
