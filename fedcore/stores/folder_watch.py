"""Noticing that a run's folder was moved, deleted or taken over, before writing there."""

import os
import shutil
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fedcore.errors import RunFailed
from fedcore.stores import disk, folder
from fedcore.stores.database import Database
from fedcore.stores.lease import Lease


class FolderWatch:
    """It keeps the last completed round's files open, so that they outlast a deletion."""

    def __init__(self, root: Path, run_id: str, database: Database, lease: Lease) -> None:
        self._root = root
        self._run_id = run_id
        self._database = database
        self._log = (root / folder.LOG).stat()
        self._marker = (root / folder.MARKER).open("rb")
        self._held: dict[str, BinaryIO] = {}
        self._open = ExitStack()
        self._problem = ""
        self._lease = lease
        database.before_write = self._check_lease

    def hold(self, round: int) -> None:
        query = "SELECT path FROM files WHERE role IN ('weights', 'server') AND round = ?"
        with self._open, ExitStack() as opened:
            names = [name for (name,) in self._database.rows(query, round)]
            self._held = {n: opened.enter_context((self._root / n).open("rb")) for n in names}
            self._open = opened.pop_all()

    def check(self) -> None:
        if not self._problem:
            if self._is_there(folder.LOG, self._log):
                return
            self._problem = self._explain()
        raise RunFailed(self._problem)

    def close(self) -> None:
        self._open.close()
        self._marker.close()

    def _check_lease(self) -> None:
        if self._is_there(folder.LOG, self._log):  # Otherwise the lease there is another folder's.
            self._lease.check()

    def _is_there(self, name: str, original: os.stat_result) -> bool:
        with suppress(OSError):
            return os.path.samestat((self._root / name).stat(), original)
        return False

    def _explain(self) -> str:
        marker = os.fstat(self._marker.fileno())
        if marker.st_nlink and not self._is_there(folder.MARKER, marker):
            return (
                f"The run folder {self._root} was moved while the run wrote to it. It holds every "
                "completed round: start the run again with its new place as run_dir."
            )
        problem = f"The run folder {self._root}, or its log, was deleted while the run wrote to it."
        try:
            return (
                f"{problem} To go on from its last completed round, use run_dir={self._rescue()!r}."
            )
        except OSError as error:
            return f"{problem} Its last completed round could not be saved elsewhere: {error}."

    def _rescue(self) -> str:
        parent = self._root.parent if self._root.parent.is_dir() else None
        place = Path(tempfile.mkdtemp(prefix=f"{self._root.name}-rescued-", dir=parent))
        folder.claim(place, self._run_id)
        for name, file in self._held.items():
            disk.make_folder((place / name).parent)
            disk.write(place / name, partial(shutil.copyfileobj, file))
        with closing(Database(place / folder.LOG, writable=True)) as copy:
            self._database.copy_to(copy)
            with copy.transaction() as tables:
                for (name,) in tables.execute("SELECT path FROM files").fetchall():
                    if not (place / name).exists():
                        tables.execute("DELETE FROM files WHERE path = ?", (name,))
        return str(place)
