"""A run as the host sees it: a handle in its event loop, and at the end a result."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from types import EllipsisType
from typing import Any

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from msgspec import structs

from fedcore.clients import ClientId
from fedcore.engine.bus import Bus, Stream
from fedcore.engine.controls import Controls
from fedcore.engine.driver import Driver, OpenedRun
from fedcore.engine.result import RunResult
from fedcore.engine.run_config import RunConfig
from fedcore.engine.subscriber_runner import SubscriberRunner
from fedcore.errors import InvalidInput
from fedcore.events import Event, WarningRaised
from fedcore.ports.jobs import Notice
from fedcore.ports.model import ModelHolder, as_given
from fedcore.ports.store import E
from fedcore.stores import event_codec

_GRACE = 0.25
"""Seconds to wait for subscribers where a slow one must not hold the host up."""
_STUCK_ON_LEAVING, _STUCK_AT_THE_END = 3.0, 15.0
"""Seconds in one call after which a subscriber is given up."""


class _ShieldedTasks:
    """The run's own tasks. They outlast a cancellation of the host's, in order to clean up."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._scopes: list[anyio.CancelScope] = []

    def start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def shielded_work() -> None:
            with scope:
                await work()

        self._scopes.append(scope := anyio.CancelScope(shield=True))
        self._tasks.start_soon(shielded_work)

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()


class Run:
    """What `async with federation.start()` gives."""

    def __init__(self, driver: Driver, bus: Bus, opened: OpenedRun) -> None:
        self.store = opened.storage.store
        self._driver = driver
        self._bus = bus
        self._opened = opened
        self._subscribers: list[SubscriberRunner] = []
        self._result: RunResult | None = None
        self._asked = False

    def events(self, *kinds: type[E], after: int | None = None, live: bool = False) -> Stream[E]:
        """The events of these kinds (or all), from the run's first or those above the seq `after`.

        A `live` stream begins with this start of the run, and skips ahead when it falls far
        behind. It counts what it skipped in `lost`, and yields `EventsLost` if that kind is wanted.
        """
        start = after if after is not None else self._opened.first_seq if live else 0
        return Stream(self._bus, self.store, kinds, start, live)

    @property
    def warnings(self) -> tuple[WarningRaised, ...]:
        """Those so far."""
        return self._driver.warnings.all()

    def publish(self, event: Event) -> None:
        """Add an event of your own to the log and its streams. Any thread may call this."""
        event_codec.check_publishable(event)
        if self._driver.closed:
            raise InvalidInput("The run is closed. Publish inside its 'async with' block.")
        self._append(event)

    @property
    def controls(self) -> Controls:
        """The commands below as blocking calls, for a thread without an event loop."""
        if self._opened.controls is None:
            raise InvalidInput("This rank follows rank 0, which alone takes commands.")
        return self._opened.controls

    async def pause(self) -> None:
        """Return once the round under way is completed. No other begins, and workers stay."""
        await to_thread.run_sync(partial(self.controls.pause, wait=False))
        await self._bus.until(lambda: self.controls.is_still)

    async def resume(self) -> None:
        await to_thread.run_sync(self.controls.resume)

    async def configure(
        self,
        *,
        config: Mapping[str, Any] | None = None,
        cohort: int | EllipsisType | None = ...,
        server_lr: float | None = None,
        rounds: int | EllipsisType | None = ...,
    ) -> int:
        """Change these settings, and return the first round that has them.

        `config` changes the keys that it has. `cohort=None` is all clients, and `rounds=None` goes
        on until the run is stopped.
        """
        changes = partial(self.controls.configure, config=config, cohort=cohort)
        return await to_thread.run_sync(partial(changes, server_lr=server_lr, rounds=rounds))

    async def add_clients(self, clients: Mapping[Any, Any] | Iterable[ClientId]) -> int:
        """Return the first round that may draw them. Real sites are given by name alone, and so
        may be a client that was removed."""
        return await to_thread.run_sync(self.controls.add_clients, clients)

    async def remove_clients(self, clients: Iterable[ClientId]) -> int:
        """Return the first round without them. Their states are kept, in case they come back."""
        return await to_thread.run_sync(self.controls.remove_clients, clients)

    def model(self) -> Any:
        """A copy of the model with the newest committed weights."""
        return as_given(self._driver.model())

    def __repr__(self) -> str:
        paused = self._opened.controls is not None and self._opened.controls.is_paused
        state = "ended" if self._driver.outcome is not None else "paused" if paused else "running"
        return f"Run({state}, round={self._driver.round})"

    async def stop(self, *, finish_round: bool = False) -> None:
        """End the run now, or after the round under way. It can be resumed."""
        self._driver.stop(finish_round=finish_round)
        await self._bus.until(lambda: self._driver.outcome is not None)

    async def result(self) -> RunResult:
        """Wait for the run to end. If it failed, this raises its error."""
        await self._bus.until(lambda: self._driver.outcome is not None)
        outcome, self._asked = self._driver.outcome, True
        assert outcome is not None
        await self._caught_up(self._bus.head, _GRACE)
        if isinstance(outcome, BaseException):
            raise outcome
        self._driver.warnings.raise_if_strict()
        final, model, weights = outcome
        self._result = self._result or RunResult(
            model=as_given(model),
            module=model if isinstance(model, ModelHolder) else None,
            weights=weights,
            stored=final.weights,
            rounds=final.rounds,
            reason=final.reason,
            store=self.store,
            warnings=self.warnings,
            best_by=self._driver.run_config.best_by,
        )
        return self._result

    def _append(self, event: Event) -> None:
        self._opened.storage.log.append(structs.replace(event, round=self._driver.round))

    def _subscribe(self, shielded: _ShieldedTasks) -> None:
        for each in self._opened.subscriptions:
            after = 0 if each.replay else self._opened.first_seq
            stream = self.events(*each.kinds, after=after, live=each.live)
            self._subscribers.append(
                subscriber := SubscriberRunner(
                    each.callback, stream, self._driver.warnings.subscriber_failed
                )
            )
            shielded.start(subscriber.run)
        shielded.start(self._tell_when_caught_up)

    async def _tell_when_caught_up(self) -> None:
        await self._bus.until(lambda: self._driver.rounds_over)
        await self._caught_up(self._bus.head, math.inf)
        self._driver.caught_up.set()

    async def _drain(self, patience: float) -> None:
        """Let subscribers have the rest of the log, for as long as none is stuck in one call."""
        while behind := [
            each for each in self._subscribers if not each.has_reached(self._bus.head)
        ]:
            calls = [each.calls for each in behind]
            await self._caught_up(self._bus.head, patience)
            for each, before in zip(behind, calls, strict=True):
                if each.calls == before and not each.has_reached(self._bus.head):
                    each.done = True
                    message = (
                        f"The subscriber {each.name} did not return within {patience:g} seconds of "
                        "the run's end, and misses its last events. Give its calls a time limit."
                    )
                    self._driver.warnings.warn(Notice("subscriber-stuck", message, each.name))

    async def _caught_up(self, seq: int, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while not all(subscriber.has_reached(seq) for subscriber in self._subscribers):
                await anyio.sleep(0.002)


@asynccontextmanager
async def started(run_config: RunConfig) -> AsyncIterator[Run]:
    """Whatever ends the block, the workers are gone and the folder unlocked when it returns."""
    failure: BaseException | None = None
    bus = Bus()
    async with anyio.create_task_group() as tasks:
        driver, shielded, run = Driver(run_config, bus), _ShieldedTasks(tasks), None
        try:
            await bus.until(lambda: driver.opened is not None or driver.outcome is not None)
            if driver.opened is None:
                assert isinstance(driver.outcome, BaseException)
                raise driver.outcome
            run = Run(driver, bus, driver.opened)
            run._subscribe(shielded)
            yield run
            early = driver.outcome is None
            await run.stop()
            await run._drain(_STUCK_ON_LEAVING if early else _STUCK_AT_THE_END)
            if not run._asked:  # A failure must not pass unnoticed.
                await run.result()
            if not isinstance(driver.outcome, BaseException):
                driver.warnings.raise_if_strict()
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            failure = error  # Raised below, where no task group wraps it in an exception group.
        finally:
            with closing(shielded), anyio.CancelScope(shield=True):
                await _shut_down(driver, bus, run)
    if failure is not None:
        raise failure


async def _shut_down(driver: Driver, bus: Bus, run: Run | None) -> None:
    """asyncio's own `Task.cancel` gets through a shield, so it is held back until the end."""
    cancelled: BaseException | None = None
    driver.stop()
    while not driver.closed:
        try:
            await bus.until(lambda: driver.outcome is not None)
            if run is not None and cancelled is None:
                await run._caught_up(bus.head, _GRACE)
            driver.release()
            await bus.until(lambda: driver.closed)
        except anyio.get_cancelled_exc_class() as error:
            cancelled = error
        except BaseException:
            driver.release()
            raise
    driver.join()
    if cancelled is not None:
        raise cancelled
