"""Writing the log. An event reaches readers only once it is durable.

Events wait up to 30 ms to share a transaction, and get their `seq` when it is written. So no
subscriber sees an event that a crash takes back, and no `seq` is used twice.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import force_setattr

from fedcore.events import AttemptAbandoned, Event
from fedcore.formats import identifier_of
from fedcore.stores import event_codec
from fedcore.stores.database import Database, Statement

_BATCH_SECONDS = 0.03
"""Seconds that an event may wait, so that many share one transaction."""
_BATCH = 5000
"""Events in one background transaction, so that queries get their turn in between."""
_PROVISIONAL = [name for name, kind in event_codec.BUILT_IN.items() if kind.provisional]


class EventLog:
    def __init__(self, database: Database, announce: Callable[[list[Event]], None]) -> None:
        """`announce` gets each batch once it is durable, in order, on whichever thread wrote it."""
        self.head: int = database.value("SELECT MAX(seq) FROM events") or 0
        self._database = database
        self._announce = announce
        self._waiting: deque[Event] = deque()
        self._pending = threading.Event()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_behind, name="fedcore-log", daemon=True)
        self._writer.start()

    def append(self, event: Event) -> None:
        """Take an event that no one else holds. Any thread may call this, and it never waits."""
        force_setattr(event, "time", time.time())
        self._waiting.append(event)
        if not self._pending.is_set():
            self._pending.set()

    def commit(self, *events: Event, also: Sequence[Statement] = ()) -> None:
        """Make the waiting events durable, with these and `also`, in one transaction."""
        for event in events:
            force_setattr(event, "time", event.time or time.time())
        with self._database.lock:
            self._write(len(self._waiting), events, also)

    def abandon_after(self, round: int) -> None:
        """Void the work of later rounds, if there is any."""
        later = (
            "SELECT seq FROM events INDEXED BY events_by_round WHERE round > ? "
            f"AND kind IN ({', '.join('?' * len(_PROVISIONAL))}) AND seq NOT IN voided"
        )
        arguments = (round, *_PROVISIONAL)
        if self._database.rows(f"{later} LIMIT 1", *arguments):
            self.commit(
                AttemptAbandoned(round=round),
                also=[
                    (f"INSERT INTO voided {later}", arguments),
                    ("DELETE FROM metrics WHERE round > ?", (round,)),
                    ("DELETE FROM client_states WHERE round > ?", (round,)),
                    ("UPDATE files SET role = 'set aside' WHERE round > ?", (round,)),
                ],
            )

    def close(self) -> None:
        self._closing.set()
        self._pending.set()
        self._writer.join()

    def _write(self, count: int, events: Sequence[Event], also: Sequence[Statement]) -> None:
        waited = [self._waiting.popleft() for _ in range(count)]
        batch = [*waited, *events]
        if not batch and not also:
            return
        try:
            values: list[object] = []
            for seq, event in enumerate(batch, self.head + 1):
                force_setattr(event, "seq", seq)
                # sqlite3 binds a bytearray at once, but first looks for an adapter for bytes.
                values += (
                    seq,
                    event.round,
                    identifier_of(type(event)),
                    bytearray(event_codec.encode(event)),
                )
            with self._database.transaction() as connection:
                for statement, arguments in (*also, *_insertions(values)):
                    connection.execute(statement, arguments)
        except BaseException:
            self._waiting.extendleft(reversed(waited))
            raise
        self.head += len(batch)
        if batch:
            self._announce(batch)

    def _write_behind(self) -> None:
        last = False
        while not last:
            self._pending.wait()
            last = self._closing.wait(_BATCH_SECONDS)
            self._pending.clear()
            last = last or self._closing.is_set()
            # The events stay waiting, so the run's next commit meets the same error and raises it.
            with suppress(Exception):
                while self._waiting:
                    with self._database.lock:
                        self._write(min(len(self._waiting), _BATCH), (), ())


def _insertions(values: list[object]) -> Iterator[Statement]:
    """Many rows a statement, since each one gives up the GIL, and a busy host may keep it for
    5 ms. Their counts are powers of two, so that few statements need to be compiled."""
    start = 0
    while left := (len(values) - start) // 4:
        rows = min(128, 1 << left.bit_length() - 1)
        statement = "INSERT OR FAIL INTO events VALUES " + ",".join(["(?,?,?,?)"] * rows)
        yield statement, values[start : (start := start + 4 * rows)]
