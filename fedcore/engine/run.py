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
    """A run under way, as `async with federation.start() as run` gives it.

    The host can follow its events, use its model and steer it, from any thread's asyncio or trio
    loop.

    `configure`, `add_clients` and `remove_clients` return as soon as the command is durable in the
    log. They return the first round that has the change: the next that has not begun, which under
    `overlap` may be the one after next. So a steered run ends with the same bytes as a run that had
    those changes scheduled, through any crash.

    A command that is refused raises `InvalidInput` and changes nothing. These are refused:

    - another cohort or other clients under differential privacy, whose budget is accounted for
      those of the start;
    - a cohort above the number of clients or below the quorum;
    - too few clients for Krum, for a masking threshold or for FedBuff's buffer;
    - a client that is missing from `Weighted`'s weights, or from a strategy's `speeds`;
    - whatever a sampler's or a stage's own `check_clients` refuses.
    """

    def __init__(self, driver: Driver, bus: Bus, opened: OpenedRun) -> None:
        self.store = opened.storage.store
        """The run's log and checkpoints so far."""
        self._driver = driver
        self._bus = bus
        self._opened = opened
        self._subscribers: list[SubscriberRunner] = []
        self._result: RunResult | None = None
        self._asked = False

    def events(self, *kinds: type[E], after: int | None = None, live: bool = False) -> Stream[E]:
        """A stream of the run's events for `async for`, which ends when the run does.

        A stream never slows the run. One that falls behind reads on from the log.

        Args:
            *kinds: The event classes to yield. The default is all.
            after: Begin after the event with this `seq`. The default is the run's very first event,
                or for a live stream the first of this start.
            live: Skip ahead rather than fall more than about 8,192 events behind. The stream counts
                what it skipped in its `lost`, and yields an `EventsLost` if `kinds` includes that.
        """
        start = after if after is not None else self._opened.first_seq if live else 0
        return Stream(self._bus, self.store, kinds, start, live)

    @property
    def warnings(self) -> tuple[WarningRaised, ...]:
        """The warnings so far, one for each cause."""
        return self._driver.warnings.all()

    def publish(self, event: Event) -> None:
        """Add an event of your own to the log and its streams. Any thread may call this.

        Args:
            event: An instance of your own subclass of `Event`, with up to 1 MiB of plain values. It
                may also be a `MetricRecorded`, which is not merged into the round's metrics.
        """
        event_codec.check_publishable(event)
        if self._driver.closed:
            raise InvalidInput("The run is closed. Publish inside its 'async with' block.")
        self._append(event)

    @property
    def controls(self) -> Controls:
        """The five commands as blocking calls, for a thread without an event loop.

        It has `pause`, `resume`, `configure`, `add_clients` and `remove_clients`.
        """
        if self._opened.controls is None:
            raise InvalidInput("This rank follows rank 0, which alone takes commands.")
        return self._opened.controls

    async def pause(self) -> None:
        """Begin no further round, and return once the one under way is completed.

        Workers and sites stay. A paused run does not end by itself, and a restart is not paused.
        """
        await to_thread.run_sync(partial(self.controls.pause, wait=False))
        await self._bus.until(lambda: self.controls.pause_settled)

    async def resume(self) -> None:
        """End a pause."""
        await to_thread.run_sync(self.controls.resume)

    async def configure(
        self,
        *,
        config: Mapping[str, Any] | None = None,
        cohort: int | EllipsisType | None = ...,
        server_lr: float | None = None,
        rounds: int | EllipsisType | None = ...,
    ) -> int:
        """Change the settings that are given, and return the first round that has them.

        A change survives restarts, until the program is started with another value for that setting
        than it had when the command came. Schedules act on the changed value.

        Args:
            config: The keys of `config` to change. Values may be numbers, text, lists, tuples and
                dicts.
            cohort: The number of clients in a round, or None for all.
            server_lr: The server's learning rate.
            rounds: The last round, or None to go on until stopped. It cannot lie before a round
                that has begun. A privacy budget still ends the run. `Context.rounds` follows it,
                except at a site of release 0.1.0.
        """
        changes = partial(self.controls.configure, config=config, cohort=cohort)
        return await to_thread.run_sync(partial(changes, server_lr=server_lr, rounds=rounds))

    async def add_clients(self, clients: Mapping[Any, Any] | Iterable[ClientId]) -> int:
        """Add clients, and return the first round that may draw them.

        A run folder keeps no data. So a new process must pass the added clients in `clients=`, and
        is refused if it does not. Until then, their data is sent to a worker anew in each round
        that uses it. New data cannot be sent to the ranks of torch.distributed.

        To add a real site, give it a token, then add its name, and then let it join. Its first
        round waits for it for the coordinator's `patience`.

        Args:
            clients: Their data by name. Real sites, and clients that were removed, are given as a
                list of names.
        """
        return await to_thread.run_sync(self.controls.add_clients, clients)

    async def remove_clients(self, clients: Iterable[ClientId]) -> int:
        """Remove clients, and return the first round without them.

        Their states are kept, in case they come back. They stay removed after a restart, even if
        `clients=` still has them. A removed site stays connected, and gets the final weights, until
        you revoke its token.
        """
        return await to_thread.run_sync(self.controls.remove_clients, clients)

    def model(self) -> Any:
        """A copy of the model with the newest committed weights.

        The call blocks while it copies, so make it on a thread if the model is large.
        """
        return as_given(self._driver.model())

    def __repr__(self) -> str:
        paused = self._opened.controls is not None and self._opened.controls.is_paused
        state = "ended" if self._driver.outcome is not None else "paused" if paused else "running"
        return f"Run({state}, round={self._driver.round})"

    async def stop(self, *, finish_round: bool = False) -> None:
        """End the run now, or with `finish_round` after the round under way. It can be resumed."""
        self._driver.stop(finish_round=finish_round)
        await self._bus.until(lambda: self._driver.outcome is not None)

    async def result(self) -> RunResult:
        """Wait for the run to end, and return its result. If it failed, this raises its error."""
        await self._bus.until(lambda: self._driver.outcome is not None)
        self._asked = True
        await self._caught_up(self._bus.head, _GRACE)
        if isinstance(self._driver.outcome, BaseException):
            raise self._driver.outcome
        self._driver.warnings.raise_if_strict()
        assert self._driver.outcome is not None
        final, model, weights = self._driver.outcome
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
        """Wait until subscribers have the whole log, and give up on any that is stuck in one
        call."""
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
    failures: list[BaseException] = []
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
            failures.append(error)  # Raised below, where no task group wraps it in a group.
        finally:
            with closing(shielded), anyio.CancelScope(shield=True):
                await _shut_down(driver, bus, run)
    if failures:
        raise failures.pop()  # A variable of this frame would make a cycle with the traceback.


async def _shut_down(driver: Driver, bus: Bus, run: Run | None) -> None:
    """Stop the driver and wait for it. asyncio's own `Task.cancel` gets through a shield, so such a
    cancellation is raised only afterwards."""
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
    driver.let_go_of_error()
    if cancelled is not None:
        raise cancelled
