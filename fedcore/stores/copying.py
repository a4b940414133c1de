"""Taking a run folder apart and putting it together again, for a `Mirror`."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fedcore.clients import ClientId
from fedcore.errors import RunDamaged
from fedcore.events import RoundCompleted
from fedcore.stores import disk, folder
from fedcore.stores.committer import metric_rows
from fedcore.stores.database import Database
from fedcore.stores.files import FILE_NAME
from fedcore.stores.store import Store


class RunReader:
    """The raw rows of a run folder's log at one moment, for a `Mirror` that copies them.

    It holds a read transaction while the run goes on, so call its `close()` soon.
    """

    def __init__(self, place: Path) -> None:
        self.has_log = (place / folder.LOG).exists()
        """Whether the folder has a log yet."""
        self._log = Database(place / folder.LOG)
        self._log.rows("BEGIN")
        self.close = self._log.close

    def head(self) -> int:
        """The `seq` of the newest event."""
        return int(self._log.value("SELECT MAX(seq) FROM events") or 0)

    def events(self, after: int, through: int) -> list[tuple[int, int, str, bytes]]:
        """The seq, round, kind and body of each event above `after`, up to `through`."""
        query = "SELECT seq, round, kind, body FROM events WHERE seq > ? AND seq <= ?"
        return self._log.rows(query, after, through)

    def voided(self) -> list[int]:
        """The `seq` of each event of an abandoned attempt."""
        return [seq for (seq,) in self._log.rows("SELECT seq FROM voided")]

    def client_states(self) -> list[tuple[ClientId, int, int, str]]:
        """The client, round, part and digest of each part of a client's state."""
        return self._log.rows("SELECT client, round, part, digest FROM client_states")

    def client_state(self, client: ClientId, round: int, part: int) -> bytes:
        """The bytes of one such part."""
        query = "SELECT body FROM client_states WHERE client = ? AND round = ? AND part = ?"
        return bytes(self._log.value(query, client, round, part))

    def assets(self) -> list[tuple[str, str]]:
        """The name and digest of each asset."""
        return self._log.rows("SELECT name, digest FROM assets")

    def asset(self, name: str) -> bytes:
        """The bytes of one asset."""
        return bytes(self._log.value("SELECT body FROM assets WHERE name = ?", name))

    def files(self) -> list[tuple[str, str, int, int, str]]:
        """The path, role, round, size and digest of each file."""
        query = "SELECT path, role, round, bytes, digest FROM files WHERE role != 'set aside'"
        return self._log.rows(query)


def rebuild_run(
    place: Path,
    run_id: str,
    events: Iterable[Any],
    voided: Iterable[int],
    client_states: Iterable[Any],
    assets: Iterable[Any],
    files: Iterable[Any],
) -> None:
    """Fill a folder with a run, from rows as a `RunReader` gives them.

    The row of a client state or an asset has its bytes as one more item, and that of a file has an
    iterable of its pieces. The log is written last, so an attempt that is cut short begins again.
    """
    folder.claim(place, run_id)
    for leftover in place.glob(f"{folder.LOG}*"):
        leftover.unlink()
    unfinished = place / f"{folder.LOG}.partial"
    with closing(Database(unfinished, writable=True)) as log, log.transaction() as tables:
        tables.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", events)
        tables.executemany("INSERT INTO voided VALUES (?)", [(seq,) for seq in voided])
        for event in Store(log, None).events(RoundCompleted):
            for statement, arguments in metric_rows(event):
                tables.execute(statement, arguments)
        tables.executemany("INSERT INTO client_states VALUES (?, ?, ?, ?, ?)", client_states)
        tables.executemany("INSERT INTO assets VALUES (?, ?, ?)", assets)
        for name, role, *facts, pieces in files:
            if not FILE_NAME.fullmatch(name):
                raise RunDamaged(f"The remote copy lists {name!r}, which is no file of a run.")
            # A damaged file is saved as it is: the engine checks its digest and falls back.
            path = f"{'checkpoints' if role == 'checkpoint' else 'state'}/{name}"
            disk.make_folder((place / path).parent)
            disk.write(place / path, partial(_write_all, pieces))
            disk.sync_folder((place / path).parent)
            tables.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", (path, role, *facts))
    unfinished.replace(place / folder.LOG)
    disk.sync_folder(place)


def _write_all(pieces: Iterable[bytes], stream: BinaryIO) -> None:
    for piece in pieces:
        stream.write(piece)
