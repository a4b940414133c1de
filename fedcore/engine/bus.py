"""Passing durable events to streams.

Each stream is a cursor, which reads recent events from memory and older ones from SQLite. So the
writer never waits for a reader, and a slow reader loses nothing.
"""

import bisect
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from fedcore.events import Event, EventsLost
from fedcore.executors import Wakeup
from fedcore.stores import Store
from fedcore.stores.event_codec import by_name

E = TypeVar("E", bound=Event, covariant=True)

RING = 8192
"""How many of the newest events are kept in memory, and so how far a live reader may lag."""
_PAGE = 1024


class Bus:
    def __init__(self) -> None:
        self.head = 0
        """The `seq` of the newest durable event."""
        self.ended = False
        """The run is over, so a reader that has reached the head is done."""
        self._recent: list[Event] = []
        self._waiting: set[Wakeup] = set()
        self._readers: dict[Wakeup, Stream[Event]] = {}
        self._lock = threading.Lock()

    def notify(self) -> None:
        """Wake the tasks that wait in `until`, to check their condition. Any thread may call it."""
        with self._lock:
            waiting, self._waiting = self._waiting, set()
        for wakeup in waiting:
            wakeup.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if condition():
                    return
                self._waiting.add(wakeup := Wakeup())
            try:
                await wakeup.wait()
            finally:
                with self._lock:
                    self._waiting.discard(wakeup)

    async def more_for(self, stream: "Stream[Event]") -> None:
        """Wait for the run's end, or for events that the stream may want."""
        with self._lock:
            if self.ended or self.head > stream.cursor:
                return
            self._readers[wakeup := Wakeup()] = stream
        try:
            await wakeup.wait()
        finally:
            with self._lock:
                self._readers.pop(wakeup, None)

    def deliver(self, batch: list[Event]) -> None:
        """Take a durable batch. A reader that wants none of it is not woken, since its loop would
        take the GIL."""
        kinds = set(map(type, batch))
        with self._lock:
            self._recent += batch
            if len(self._recent) > 2 * RING:
                del self._recent[: -max(RING, len(batch))]
            self.head = batch[-1].seq
            for wakeup, stream in list(self._readers.items()):
                if any(issubclass(kind, stream.kinds) for kind in kinds):
                    del self._readers[wakeup]
                    wakeup.set()
                else:
                    stream.cursor = max(stream.cursor, self.head)

    def end(self) -> None:
        with self._lock:
            self.ended = True
            self._waiting.update(self._readers)
        self.notify()

    def recent(self, after: int) -> tuple[int, list[Event]]:
        """The `seq` before the oldest event in memory, and a page of those above `after`."""
        with self._lock:
            start = bisect.bisect(self._recent, after, key=lambda event: event.seq)
            floor = self._recent[0].seq - 1 if self._recent else self.head
            return floor, self._recent[start : start + _PAGE]


class Stream(Generic[E]):
    """A run's events in order, to iterate with `async for`. It ends when the run has."""

    def __init__(
        self, bus: Bus, store: Store, kinds: Sequence[type[Event]], after: int, live: bool
    ) -> None:
        by_name(kinds)  # Refuses what is not a kind of event.
        self.lost = 0
        """How many events a live stream has skipped."""
        self.cursor = after
        self._bus = bus
        self._store = store
        self.kinds = tuple(kinds) or (Event,)
        self._live = live
        self._page: deque[Event] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        if not self._page:
            self._page.extend(await self.next_page())
            if not self._page:
                raise StopAsyncIteration
        return cast(E, self._page.popleft())

    async def next_page(self) -> list[Event]:
        """Some more events, or none if there will be no more."""
        page: list[Event] = []
        while not page:
            await anyio.lowlevel.checkpoint()
            ended = self._bus.ended
            floor, recent = self._bus.recent(self.cursor)
            if self.cursor < floor:
                catch_up = self._skip if self._live else self._read
                page, self.cursor = await anyio.to_thread.run_sync(catch_up, floor)
            elif recent:
                page = [event for event in recent if isinstance(event, self.kinds)]
                self.cursor = recent[-1].seq
            elif ended:
                break
            else:
                await self._bus.more_for(self)
        return page

    def _read(self, floor: int) -> tuple[list[Event], int]:
        page = self._store.events(*self.kinds, after=self.cursor, limit=_PAGE)
        return page, page[-1].seq if page else floor

    def _skip(self, floor: int) -> tuple[list[Event], int]:
        count = self._store.count(*self.kinds, after=self.cursor, through=floor)
        self.lost += count
        told = count and issubclass(EventsLost, self.kinds)
        return [EventsLost(count, seq=floor)] if told else [], floor
