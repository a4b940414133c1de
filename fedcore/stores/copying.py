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
    """One view of a folder's log, while events go on being added to it. Close it soon."""

    def __init__(self, place: Path) -> None:
        self.has_log = (place / folder.LOG).exists()
        self._log = Database(place / folder.LOG)
        self._log.rows("BEGIN")
        self.close = self._log.close

    def head(self) -> int:
        return int(self._log.value("SELECT MAX(seq) FROM events") or 0)

    def events(self, after: int, through: int) -> list[tuple[int, int, str, bytes]]:
        """Each one's seq, round, kind and body."""
        query = "SELECT seq, round, kind, body FROM events WHERE seq > ? AND seq <= ?"
        return self._log.rows(query, after, through)

    def voided(self) -> list[int]:
        return [seq for (seq,) in self._log.rows("SELECT seq FROM voided")]

    def client_states(self) -> list[tuple[ClientId, int, int, str]]:
        """Each one's client, round, part and digest."""
        return self._log.rows("SELECT client, round, part, digest FROM client_states")

    def client_state(self, client: ClientId, round: int, part: int) -> bytes:
        query = "SELECT body FROM client_states WHERE client = ? AND round = ? AND part = ?"
        return bytes(self._log.value(query, client, round, part))

    def assets(self) -> list[tuple[str, str]]:
        """Each one's name and digest."""
        return self._log.rows("SELECT name, digest FROM assets")

    def asset(self, name: str) -> bytes:
        return bytes(self._log.value("SELECT body FROM assets WHERE name = ?", name))

    def files(self) -> list[tuple[str, str, int, int, str]]:
        """Each one's path, role, round, bytes and digest."""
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
    """Fill a folder with rows as `RunReader` gives them. A state's and an asset's end with its
    bytes, and a file's with its pieces. The log comes last, so a cut attempt is begun again."""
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
